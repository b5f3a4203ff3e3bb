// The reader's entries on this slide: reading them, adding to them, and undoing that.
import { byId, once, onKey } from "../../../heatmaps/scripts/dom.js";
import { data } from "../../../heatmaps/scripts/slide.js";
import { drawingChanges, hasCorners, isDrawing, removeLastCorner } from "./drawing.js";
import { add, currentEntries, history } from "./journal.js";
import { readerId } from "./reader.js";
import { site } from "./site.js";

// Each has what was done, in words, and the entries that would take it back.
const steps = [];
const isOwn = (entry, kind) =>
  entry.slide === data.slide && entry.kind === kind && entry.reader === readerId;

export const hasSeenPrediction = () => !site.is_blind || history.some((e) => isOwn(e, "diagnosis"));

// In the order in which they were first made, which an edit does not change.
export const readersEntries = (kind) => currentEntries.filter((entry) => isOwn(entry, kind));

export const readersEntry = (kind, key = "") =>
  readersEntries(kind).find((entry) => (entry.key ?? "") === key);

// For what cannot be undone, and for typing that goes on from a `draft`.
export function enter(fields, draft) {
  // A file that is saved before the prediction is shown must not reveal it.
  const call = hasSeenPrediction() || fields.kind === "diagnosis" ? (data.call ?? "") : "";
  const about = { reader: readerId, slide: data.slide, model_id: data.modelId, call };
  return add({ ...about, ...fields, had_seen_call: hasSeenPrediction() }, draft);
}

// One step that can be undone. Gives its last entry.
export function record(words, ...entries) {
  const before = entries.map(({ kind, key = "" }) => readersEntry(kind, key) ?? { kind, key });
  steps.push({ words, before });
  showUndo();
  return entries.map((fields) => enter(fields)).at(-1);
}

// While an outline is being drawn, only its corners are undone.
function undo() {
  if (isDrawing()) return removeLastCorner();
  for (const fields of steps.pop()?.before ?? []) enter(fields);
  showUndo();
}

function showUndo() {
  let words = steps.at(-1)?.words;
  if (isDrawing()) words = hasCorners() ? "the last corner" : "";
  const title = words ? `Undo ${words}` : "There is nothing to undo";
  Object.assign(byId("undo"), { title, disabled: !words });
}

export function addUndo() {
  byId("undo").onclick = once(undo);
  onKey("u", undo);
  onKey("z", (event) => !event.shiftKey && undo(), { withControl: true });
  drawingChanges.addEventListener("change", showUndo);
  showUndo();
}

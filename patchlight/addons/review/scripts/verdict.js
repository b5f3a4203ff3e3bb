// The reader's verdict on the prediction, and their diagnosis.
import { byId, onKey } from "../../../heatmaps/scripts/dom.js";
import { data } from "../../../heatmaps/scripts/slide.js";
import { changes } from "./journal.js";
import { site } from "./site.js";
import { enter, hasSeenPrediction, readersEntry, record } from "./slide_review.js";

const box = byId("diagnosis");
const verdict = () =>
  readersEntry("verdict")?.model_id === data.modelId ? readersEntry("verdict").text : "";
let draft;

// The verdict entries that a diagnosis implies. There are none unless the model predicts diagnoses.
function verdictOf(diagnosis) {
  if (!site.diagnoses.length) return [];
  if (!diagnosis) return [{ kind: "verdict", text: "" }];
  return [{ kind: "verdict", text: diagnosis === data.call ? "agree" : "disagree" }];
}

function setVerdict(text) {
  if (!hasSeenPrediction() || verdict() === text) return;
  const isPredicted = readersEntry("diagnosis")?.text === data.call;
  const entries = [{ kind: "verdict", text }];
  if (site.diagnoses.length && isPredicted !== (text === "agree"))
    entries.push({ kind: "diagnosis", text: isPredicted ? "" : data.call });
  record("the verdict", ...entries);
}

// A blind diagnosis is kept at once as a choice, which can change until the prediction is shown.
function setDiagnosis() {
  const text = box.value.trim();
  if (!hasSeenPrediction()) draft = enter({ kind: "choice", text }, draft);
  else if (draft && box.matches("input")) draft = enter({ kind: "diagnosis", text }, draft);
  else draft = record("the diagnosis", ...verdictOf(text), { kind: "diagnosis", text });
}

function reveal() {
  const text = box.value.trim();
  if (hasSeenPrediction() || !text) return;
  draft = undefined;
  for (const fields of [{ kind: "diagnosis", text }, ...verdictOf(text)]) enter(fields);
}

function show() {
  for (const text of ["agree", "disagree"])
    byId(text).setAttribute("aria-pressed", verdict() === text);
  const given = readersEntry(hasSeenPrediction() ? "diagnosis" : "choice")?.text ?? "";
  if (!box.matches("input:focus")) box.value = given;
  Object.assign(byId("reveal"), { hidden: hasSeenPrediction(), disabled: !given });
}

export function addVerdict() {
  for (const [text, key] of Object.entries({ agree: "y", disagree: "d" })) {
    byId(text).onclick = () => setVerdict(text);
    onKey(key, () => setVerdict(text));
  }
  if (box.matches("input")) box.oninput = setDiagnosis;
  else box.onchange = setDiagnosis;
  box.onblur = () => {
    draft = undefined;
  };
  byId("reveal").onclick = reveal;
  changes.addEventListener("change", show);
  show();
}

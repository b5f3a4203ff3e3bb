// The reader's verdict on the call, and their diagnosis.
import { byId, onKey } from "../../../heatmaps/scripts/dom.js";
import { data } from "../../../heatmaps/scripts/slide.js";
import { changes } from "./journal.js";
import { site } from "./site.js";
import { enter, hasSeenCall, readersEntry, record } from "./slide_review.js";

const box = byId("diagnosis");
const verdict = () =>
  readersEntry("verdict")?.model_id === data.modelId ? readersEntry("verdict").text : "";
// A verdict follows from a diagnosis only where that is one of the model's own calls.
const verdictOf = (text) =>
  site.diagnoses.length
    ? [{ kind: "verdict", text: text && (text === data.call ? "agree" : "disagree") }]
    : [];
let draft;

function setVerdict(text) {
  if (!hasSeenCall() || verdict() === text) return;
  const isTheCall = readersEntry("diagnosis")?.text === data.call;
  const entries = [{ kind: "verdict", text }];
  if (site.diagnoses.length && isTheCall !== (text === "agree"))
    entries.push({ kind: "diagnosis", text: isTheCall ? "" : data.call });
  record("the verdict", ...entries);
}

// A blind one is kept at once as a choice, which can be changed until the call is shown.
function setDiagnosis() {
  const text = box.value.trim();
  if (!hasSeenCall()) draft = enter({ kind: "choice", text }, draft);
  else if (draft && box.matches("input")) draft = enter({ kind: "diagnosis", text }, draft);
  else draft = record("the diagnosis", ...verdictOf(text), { kind: "diagnosis", text });
}

function reveal() {
  const text = box.value.trim();
  if (hasSeenCall() || !text) return;
  draft = undefined;
  for (const fields of [{ kind: "diagnosis", text }, ...verdictOf(text)]) enter(fields);
}

function show() {
  for (const text of ["agree", "disagree"])
    byId(text).setAttribute("aria-pressed", verdict() === text);
  const given = readersEntry(hasSeenCall() ? "diagnosis" : "choice")?.text ?? "";
  if (!box.matches("input:focus")) box.value = given;
  Object.assign(byId("reveal"), { hidden: hasSeenCall(), disabled: !given });
}

export function addVerdict() {
  for (const [text, key] of Object.entries({ agree: "y", disagree: "d" })) {
    byId(text).onclick = () => setVerdict(text);
    onKey(key, () => setVerdict(text));
  }
  box[box.matches("input") ? "oninput" : "onchange"] = setDiagnosis;
  box.onblur = () => {
    draft = undefined;
  };
  byId("reveal").onclick = reveal;
  changes.addEventListener("change", show);
  show();
}

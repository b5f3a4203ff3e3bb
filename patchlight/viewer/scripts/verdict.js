// The reader's verdict on the call, their diagnosis, and their comments.
import { byId, element, onKey } from "../../heatmaps/scripts/dom.js";
import { data } from "../../heatmaps/scripts/slide.js";
import { changes, reader, uuid } from "./journal.js";
import { site } from "./site.js";
import { hasSeenCall, readersEntry, record, visible } from "./slide_review.js";

const verdict = () =>
  readersEntry("verdict")?.model_id === data.modelId ? readersEntry("verdict").text : "";
let draft;

function setVerdict(text) {
  if (!hasSeenCall()) return;
  record("verdict", { text });
  if (!site.diagnoses.length) return;
  const isTheCall = readersEntry("diagnosis")?.text === data.call;
  if (text === "agree" && !isTheCall) record("diagnosis", { text: data.call });
  if (text === "disagree" && isTheCall) record("diagnosis", { text: "" });
}

// A blind diagnosis reveals the call and cannot be taken back, so a button must confirm it.
function setDiagnosis() {
  const text = byId("diagnosis").value.trim();
  if (!text && !hasSeenCall()) return;
  record("diagnosis", { text });
  if (site.diagnoses.length)
    record("verdict", { text: text && (text === data.call ? "agree" : "disagree") });
}

function typeComment() {
  draft = record("comment", { key: draft?.key ?? uuid(), text: byId("comment").value }, draft);
}

function commentItem({ key, text, reader: author }) {
  const item = element("li", {}, author === reader.name ? text : `${author}: ${text}`);
  const onclick = () => record("comment", { key });
  if (author === reader.name)
    item.append(element("button", { onclick, className: "remove" }, "Remove"));
  return item;
}

function show() {
  for (const text of ["agree", "disagree"])
    byId(text).setAttribute("aria-pressed", verdict() === text);
  byId("reveal").hidden = hasSeenCall();
  const isTyping = byId("diagnosis").matches("input:focus");
  if (hasSeenCall() && !isTyping) byId("diagnosis").value = readersEntry("diagnosis")?.text ?? "";
  byId("comments").replaceChildren(
    ...visible("comment")
      .filter(({ key }) => key !== draft?.key)
      .map(commentItem),
  );
}

export function addVerdict() {
  for (const [text, key] of Object.entries({ agree: "y", disagree: "d" })) {
    byId(text).onclick = () => setVerdict(text);
    onKey(key, () => setVerdict(text));
  }
  byId("diagnosis").onchange = ({ target }) => {
    if (hasSeenCall()) setDiagnosis();
    if (hasSeenCall() && target.matches("select")) target.blur();
  };
  byId("reveal").onclick = setDiagnosis;
  byId("comment").oninput = typeComment;
  changes.addEventListener("change", show);
  show();
}

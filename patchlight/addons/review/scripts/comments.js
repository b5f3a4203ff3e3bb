// The reader's comments: one is in the box, to be written or edited, and the others are listed.
import { byId, element, fill, once } from "../../../heatmaps/scripts/dom.js";
import { changes, uuid } from "./journal.js";
import { enter, readersEntries, readersEntry, record } from "./slide_review.js";

const box = byId("comment");
let openKey = uuid();
let draft;

function type() {
  const fields = { kind: "comment", key: openKey, text: box.value };
  draft = draft ? enter(fields, draft) : record("the comment", fields);
}

function open(key) {
  box.blur();
  openKey = key;
  show();
  box.focus();
}

function commentItem([key, text]) {
  const remove = once(() => record("removing the comment", { kind: "comment", key }));
  return element(
    "li",
    {},
    element("span", {}, text),
    element("button", { onclick: once(() => open(key)), className: "link edit" }, "Edit"),
    element("button", { onclick: remove, className: "link remove" }, "Remove"),
  );
}

function show() {
  if (document.activeElement !== box) box.value = readersEntry("comment", openKey)?.text ?? "";
  const listed = readersEntries("comment")
    .filter(({ key }) => key !== openKey)
    .map(({ key, text }) => [key, text]);
  fill(byId("comments"), listed, () => listed.map(commentItem));
}

export function addComments() {
  box.oninput = type;
  box.onblur = () => {
    draft = undefined;
  };
  box.onkeydown = ({ key }) => {
    if (key === "Escape") box.blur();
  };
  changes.addEventListener("change", show);
  show();
}

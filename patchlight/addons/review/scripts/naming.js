// The box with the reader's name, and the dialog in which another reader takes over.
import { byId, element } from "../../../heatmaps/scripts/dom.js";
import { changes } from "./journal.js";
import {
  changeReader,
  nameOf,
  otherReaders,
  readerId,
  rename,
  shownName,
  slidesRead,
} from "./reader.js";

const box = byId("reader");
const plain = (name) => name.toLowerCase().replace(/\s/g, "");
let draft;
let before;

// A name that is given is locked, so that the next person cannot take its work by typing over it.
function show() {
  const name = nameOf(readerId);
  if (document.activeElement !== box) {
    Object.assign(box, { value: name, readOnly: Boolean(name) });
    byId("rename").disabled = !name;
  }
  // Whoever types their name and then goes on as themselves leaves a namesake with no work behind.
  const isNamesake = (id) => plain(nameOf(id)) === plain(name) && slidesRead(id);
  byId("namesake").hidden = !(name && otherReaders().some(isNamesake));
}

export function offerReaders() {
  const choice = (id) => {
    const slides = slidesRead(id);
    const text = `Go on as ${shownName(id)} (${slides} slide${slides === 1 ? "" : "s"})`;
    return element("button", { onclick: () => changeReader(id) }, text);
  };
  byId("leaving").textContent = shownName(readerId);
  byId("known-readers").replaceChildren(...otherReaders().map(choice));
  byId("changing").showModal();
}

export function addNaming() {
  box.oninput = () => {
    draft = rename(box.value, draft);
  };
  box.onfocus = () => {
    before = box.value;
  };
  box.onblur = () => {
    draft = undefined;
    setTimeout(show);
  };
  box.onkeydown = ({ key }) => {
    if (key === "Escape" && draft) rename(before, draft);
    if (key === "Enter" || key === "Escape") box.blur();
  };
  byId("rename").onclick = () => {
    box.readOnly = false;
    box.focus();
  };
  byId("change-reader").onclick = offerReaders;
  byId("new-reader").onclick = () => changeReader();
  byId("stay").onclick = () => byId("changing").close();
  changes.addEventListener("change", show);
  show();
}

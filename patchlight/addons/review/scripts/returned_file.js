// The one file in which work leaves a browser, and from which it goes on in another.
import { byId, element } from "../../../heatmaps/scripts/dom.js";
import { remember } from "../../../heatmaps/scripts/memory.js";
import { inOrder, isOutdated, keep, readStorage, unsaved } from "./journal.js";
import { offerReaders } from "./naming.js";
import { adopted } from "./other_copies.js";
import { changeReader, nameOf, readerId, shownName, slidesRead } from "./reader.js";
import { site } from "./site.js";

const FORMAT_VERSION = 4;
export const SENT = `sent:${site.id}`;

export function batch(entries) {
  const { pseudonyms, study } = site;
  const about = { format_version: FORMAT_VERSION, pseudonyms, study, reader: readerId };
  return JSON.stringify({ ...about, entries });
}

export function download() {
  readStorage();
  const file = new Blob([batch([...unsaved.values()])], { type: "application/json" });
  const name = `review ${shownName(readerId)}.json`;
  element("a", { href: URL.createObjectURL(file), download: name }).click();
  remember(SENT, [...unsaved.keys()]);
}

function parsed(text) {
  const isEntry = ({ id, reader, kind, time }) =>
    [id, reader, kind].every((field) => typeof field === "string") && Number.isInteger(time);
  try {
    const file = JSON.parse(text);
    return file.entries.every(isEntry) ? file : null;
  } catch {
    return null;
  }
}

function isOfThisCopy({ pseudonyms = "", study = site.study, entries }) {
  const pages = new Map(site.pages);
  const work = entries.filter(({ slide }) => slide);
  const fits = !work.length || work.some((entry) => pages.has(entry.slide) && !isOutdated(entry));
  return pseudonyms === site.pseudonyms && study === site.study && fits;
}

// A file from another copy gives the work on the slides that both have, and its reader.
function take(file) {
  const entries = inOrder(file.entries);
  const id = file.reader ?? entries.at(-1)?.reader ?? readerId;
  const isOwn = isOfThisCopy(file);
  const shared = adopted(file.entries);
  const naming = entries.filter((entry) => entry.kind === "reader" && entry.reader === id);
  keep(isOwn ? file.entries : [...shared, ...naming]);
  let message = `That file is from another copy, so only its reader, ${shownName(id)}, is taken over.`;
  if (shared.length) message = `The work of ${shownName(id)} on this copy's slides is loaded.`;
  if (isOwn) message = `The file of ${shownName(id)} is loaded.`;
  if (id === readerId) return message;
  if (slidesRead(readerId) || ![nameOf(id), ""].includes(nameOf(readerId))) {
    offerReaders();
  } else {
    remember("loaded", message, "sessionStorage");
    changeReader(id);
  }
  return message;
}

export async function load({ target }) {
  const file = parsed(await target.files[0].text());
  target.value = "";
  let message = "That file is no review from patchlight, or it was cut short.";
  if (file?.format_version > FORMAT_VERSION) message = "That file is from a later patchlight.";
  else if (file) message = take(file);
  byId("loaded").textContent = message;
}

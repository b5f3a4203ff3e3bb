// Who is reading in this tab: an id, which never changes, and a name, which can be corrected.
import { recall, recallInTab, remember, rememberInTab } from "../../../heatmaps/scripts/memory.js";
import { add, currentEntries, history, uuid } from "./journal.js";
import { site } from "./site.js";

const KEY = `reader:${site.id}`;
// Whoever last read any copy in this browser, so that they are one reader in the next copy too.
const OF_COPIES = "reader-of-copies";
const GENERATED_ID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;

// A tab keeps its own reader. A new one takes the reader of the tab that was last used.
const recalled = () => recallInTab(KEY) ?? (site.server ? null : recall(OF_COPIES));
const before = recalled() ?? { id: uuid(), name: "" };
// In format version 1 a reader's name was their id.
export const readerId = before.id ?? before.name;
// Names what this reader has set up on this site, such as a filter or a place on a slide.
export const owner = `${site.id}:${readerId}`;

const naming = (id) => history.findLast(({ kind, reader }) => kind === "reader" && reader === id);

// Empty until the reader has given one.
export function nameOf(id) {
  if (naming(id)) return naming(id).text.trim();
  if (!GENERATED_ID.test(id)) return id;
  return id === readerId ? before.name : "";
}

export const shownName = (id) => nameOf(id) || `Reader ${id.slice(0, 4)}`;

export const slidesRead = (id) =>
  new Set(currentEntries.filter((e) => e.reader === id && e.slide).map((e) => e.slide)).size;

export const otherReaders = () =>
  [...new Set(currentEntries.map((entry) => entry.reader))].filter((id) => id !== readerId);

function rememberReader(id) {
  const reader = { id, name: nameOf(id) };
  rememberInTab(KEY, reader);
  if (!site.server) remember(OF_COPIES, reader);
}

export function rename(text, draft) {
  const entry = add({ kind: "reader", reader: readerId, text }, draft);
  rememberReader(readerId);
  return entry;
}

// Only a fresh page is sure to hold nothing of the last reader's, such as a revealed prediction.
export function changeReader(id = uuid()) {
  removeEventListener("pointerdown", rememberThisReader);
  removeEventListener("focus", rememberThisReader);
  rememberReader(id);
  rememberInTab("walk", null); // The last reader may have listed only the slides that they had left.
  location.reload();
}

function rememberThisReader() {
  rememberReader(readerId);
}

rememberThisReader();
// A name that was given in another copy must be in this one's file too.
if (!site.server && before.id && before.name && !naming(readerId)) rename(before.name);
addEventListener("pointerdown", rememberThisReader);
addEventListener("focus", rememberThisReader);
// Back may bring a page out of the browser's cache, with the reader and work that it had then.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) location.reload();
});

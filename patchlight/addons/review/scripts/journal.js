// Readers' work, as entries that are only ever added. The latest about a subject counts.
// Each has a key of its own in the browser's storage, so that two tabs cannot overwrite each other.
// There it stays until the server has it or, in a shared copy, for good.
import { forget, recallAll, remember } from "../../../heatmaps/scripts/memory.js";
import { adopted } from "./other_copies.js";
import { site } from "./site.js";

const OF_ANY_COPY = "entry:";
const PREFIX = `${OF_ANY_COPY}${site.id}:`;
const entries = new Map();
const fingerprints = new Map(site.pages.map(([name], place) => [name, site.fingerprints[place]]));
export const unsaved = new Map();
export const changes = new EventTarget();
export let isKept = true;

export function uuid() {
  const digit = (mask, bits) =>
    ((crypto.getRandomValues(new Uint8Array(1))[0] & mask) | bits).toString(16);
  return "xxxxxxxx-xxxx-4xxx-yxxx-xxxxxxxxxxxx".replace(/[xy]/g, (c) =>
    c === "x" ? digit(15, 0) : digit(3, 8),
  );
}

export const subject = ({ slide, kind, key, reader }) =>
  JSON.stringify([slide ?? "", kind, key ?? "", kind !== "region" && reader]);

// Whether an entry was made on a file that its slide no longer has.
export const isOutdated = ({ slide, fingerprint }) =>
  Boolean(fingerprint && fingerprints.get(slide)) && fingerprint !== fingerprints.get(slide);

// In order of time. In format version 1, a "name" gave a reader's work to the reader of that name.
export function inOrder(all) {
  const ordered = [...all].sort((a, b) => a.time - b.time || (a.id < b.id ? -1 : 1));
  const readers = new Map(
    ordered.filter(({ kind }) => kind === "name").map((entry) => [entry.reader, entry.text]),
  );
  return ordered.map((entry) => ({ ...entry, reader: readers.get(entry.reader) ?? entry.reader }));
}

// All entries in order of time, and those that are neither replaced nor withdrawn. Both are
// computed once for each change, since every finding's row reads them.
export let history = [];
export let currentEntries = [];

export function merge(more) {
  for (const entry of more) entries.set(entry.id, entry);
  history = inOrder(entries.values()).filter((entry) => !isOutdated(entry));
  const latest = new Map(history.map((entry) => [subject(entry), entry]));
  currentEntries = [...latest.values()].filter((entry) => entry.text || entry.polygons?.length);
  changes.dispatchEvent(new Event("change"));
}

export function keep(more) {
  for (const entry of more) {
    unsaved.set(entry.id, entry);
    isKept = remember(PREFIX + entry.id, entry) && isKept;
  }
  merge(more);
}

export function markSaved(ids) {
  for (const id of ids) {
    unsaved.delete(id);
    forget(PREFIX + id);
  }
}

// Add an entry, timed after all others on its slide whatever other machines' clocks say.
// `draft` is an earlier entry that it replaces, as while typing.
export function add(fields, draft) {
  const entry = { slide: "", key: "", text: "", ...fields, id: uuid(), study: site.study };
  const last = history.findLast(({ slide = "" }) => slide === entry.slide);
  entry.time = Math.max(Date.now(), (last?.time ?? 0) + 1);
  entry.fingerprint = fingerprints.get(entry.slide) ?? "";
  if (draft && remember(PREFIX + entry.id, entry)) {
    markSaved([draft.id]);
    entries.delete(draft.id);
  }
  keep([entry]);
  return entry;
}

export function readStorage() {
  const stored = [...adopted(recallAll(OF_ANY_COPY)), ...recallAll(PREFIX)];
  for (const entry of stored) unsaved.set(entry.id, entry);
  merge(stored);
}

addEventListener("storage", ({ key }) => {
  if (key?.includes(OF_ANY_COPY)) readStorage();
});
readStorage();

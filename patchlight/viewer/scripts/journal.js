// The reader's work, as entries that are only ever added. The latest about a subject stands.
// Each has a key of its own in the browser's storage, so that two tabs cannot overwrite each other.
// There it stays until the server has it or, in a shared copy, for good.
import { forget, recall, recallAll, remember } from "../../heatmaps/scripts/memory.js";
import { site } from "./site.js";

const PREFIX = `entry:${site.id}:`;
const READER = `reader:${site.id}`;
const entries = new Map();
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

const unnamed = () => ({ name: `Reader ${uuid().slice(0, 4)}`, isNamed: false });
export let reader = recall(READER) ?? unnamed();
remember(READER, reader);

const announce = () => changes.dispatchEvent(new Event("change"));
const subject = (entry) =>
  JSON.stringify([entry.slide, entry.kind, entry.key, entry.kind !== "region" && entry.reader]);

// Worked out once for each change, since every finding's row asks.
export let history = [];
export let standing = [];

export function merge(more) {
  for (const entry of more) entries.set(entry.id, entry);
  const ordered = [...entries.values()].sort((a, b) => a.time - b.time || (a.id < b.id ? -1 : 1));
  const names = new Map(
    ordered.filter(({ kind }) => kind === "name").map((entry) => [entry.reader, entry.text]),
  );
  history = ordered.map((entry) => ({ ...entry, reader: names.get(entry.reader) ?? entry.reader }));
  const latest = new Map(history.map((entry) => [subject(entry), entry]));
  standing = [...latest.values()].filter(
    (entry) => entry.slide && (entry.text || entry.polygons?.length),
  );
  announce();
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

// Its time is after all that it may replace, whatever the clocks of other machines say.
// `draft` is an earlier entry of which it is only a longer form, as while typing.
export function add(fields, draft) {
  const entry = { id: uuid(), reader: reader.name, slide: "", key: "", text: "", ...fields };
  const replaced = history.filter((other) => subject(other) === subject(entry));
  entry.time = Math.max(Date.now(), (replaced.at(-1)?.time ?? 0) + 1);
  if (draft && remember(PREFIX + entry.id, entry)) {
    markSaved([draft.id]);
    entries.delete(draft.id);
  }
  keep([entry]);
  return entry;
}

// A first name claims the work done so far. Any later one is another reader's.
export function setReader(name) {
  if (name === reader.name) return;
  if (name && !reader.isNamed) add({ kind: "name", text: name });
  reader = name ? { name, isNamed: true } : unnamed();
  remember(READER, reader);
  announce();
}

function readStorage() {
  const stored = recallAll(PREFIX);
  for (const entry of stored) unsaved.set(entry.id, entry);
  reader = recall(READER) ?? reader;
  merge(stored);
}

addEventListener("storage", ({ key }) => key?.includes(site.id) && readStorage());
addEventListener("pageshow", ({ persisted }) => persisted && readStorage());
readStorage();

// Work on this copy's slides that was done in another copy, where they may have had other names.
import { site } from "./site.js";

const fingerprints = new Map(site.pages.map(([name], place) => [name, site.fingerprints[place]]));
const pageOfFile = new Map();
for (const [name, fingerprint] of fingerprints) {
  // A file that is here twice could be either page.
  if (fingerprint) pageOfFile.set(fingerprint, pageOfFile.has(fingerprint) ? undefined : name);
}

// "Case 1" of another copy may be any slide, so a pseudonym counts only with its fingerprint.
function pageOf({ slide, fingerprint, study, model_id }) {
  const isSameModel = model_id === site.model_id;
  if (!isSameModel && study !== site.study) return undefined;
  if (fingerprint)
    return fingerprints.get(slide) === fingerprint ? slide : pageOfFile.get(fingerprint);
  return isSameModel && !site.pseudonyms && fingerprints.has(slide) ? slide : undefined;
}

// The entries about this copy's slides, under their names here, and those that name their readers.
// A blind copy takes none, since they would reveal the prediction before the reader has decided.
export function adopted(entries) {
  if (site.is_blind || site.server) return [];
  const work = entries
    .map((entry) => ({ ...entry, slide: entry.slide && pageOf(entry) }))
    .filter(({ slide }) => slide);
  const readers = new Set(work.map(({ reader }) => reader));
  return [...work, ...entries.filter(({ slide, reader }) => !slide && readers.has(reader))];
}

// This slide's entries, and adding to them.
import { data } from "../../heatmaps/scripts/slide.js";
import { add, history, reader, standing } from "./journal.js";
import { site } from "./site.js";

const isOwn = (entry) => entry.reader === reader.name;
const isHere = (entry, kind) => entry.slide === data.slide && entry.kind === kind;

export const hasSeenCall = () =>
  !site.pseudonyms || history.some((e) => isHere(e, "diagnosis") && isOwn(e));

// Other readers' regions and comments are shown too, unless the reading is blind.
export const visible = (kind) =>
  standing.filter((e) => isHere(e, kind) && (isOwn(e) || !site.pseudonyms));

export const readersEntry = (kind, key = "") =>
  visible(kind).find((entry) => isOwn(entry) && entry.key === key);

export function record(kind, fields, draft) {
  return add(
    { kind, slide: data.slide, model_id: data.modelId, had_seen_call: hasSeenCall(), ...fields },
    draft,
  );
}

// Entries count from the corner of the slide's bounds, as QuPath does.
export function shifted(polygons, sign) {
  const point = ([x, y]) => [
    Math.round(x + sign * data.corner[0]),
    Math.round(y + sign * data.corner[1]),
  ];
  return polygons.map((rings) => rings.map((ring) => ring.map(point)));
}

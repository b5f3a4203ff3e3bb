// The values of the patch under the pointer or, for the keyboard, under the cross in the middle.
import { byId, element } from "./dom.js";
import { arrays, data, map, xs, ys } from "./slide.js";

const rounded = (value) => Number(Number(value.toFixed(2)).toPrecision(3));
const signed = (value) => `${rounded(value) > 0 ? "+" : ""}${rounded(value)}`;

// Never rounds to 0% or 100%. Near 50% it adds a decimal, to show which side the patch is on.
export function percent(value) {
  if (value < 0.005) return "<1%";
  if (value >= 0.995) return ">99%";
  return `${(100 * value).toFixed(Math.abs(value - 0.5) < 0.005 ? 1 : 0)}%`;
}

function shareOfPrediction(share) {
  if (share < 1e-7) return "no part in the prediction";
  if (share < 1e-4) return "under 0.01% of the prediction";
  return `${Number((100 * share).toPrecision(2))}% of the prediction`;
}

const ROWS = {
  probability: (name, value) => [`Probability of ${name}`, percent(value)],
  score: (name, value) => [`Score for ${name}`, signed(value)],
  evidence: (name, value) => [
    `Evidence on ${name}`,
    rounded(value) ? signed(value) : "next to none",
  ],
  weight: (_, value) => ["Weight", shareOfPrediction(value / xs.length)],
};

// Of overlapping patches, the one whose centre is nearest.
function patchUnder({ lng, lat }) {
  const half = data.footprint / 2;
  let nearest = -1;
  let least = half;
  for (let patch = 0; patch < xs.length; patch++) {
    const distance = Math.max(Math.abs(xs[patch] + half - lng), Math.abs(ys[patch] + half + lat));
    if (distance <= least) {
      nearest = patch;
      least = distance;
    }
  }
  return nearest;
}

export function showValues(patch) {
  byId("values").hidden = patch < 0;
  if (patch < 0) return;
  const chosen = data.classes[byId("class").selectedIndex];
  const rows = chosen.layers.map(({ kind, raw }) => ROWS[kind](chosen.name, arrays[raw][patch]));
  const shown = chosen.layers[byId("layer").selectedIndex];
  if (shown.isSigned && Math.abs(arrays[shown.raw][patch]) > shown.cutoffs.at(-1))
    rows.push(["Colour", "at the end of the scale"]);
  for (const other of data.classes) {
    const layer = other.layers.find(({ kind }) => kind === "probability");
    if (other !== chosen && layer)
      rows.push(ROWS.probability(other.name, arrays[layer.raw][patch]));
  }
  rows.push(["x, y", `${xs[patch]}, ${ys[patch]}`]);
  const row = (cells) => element("tr", {}, ...cells.map((text) => element("td", {}, text)));
  byId("values").replaceChildren(...rows.map(row));
}

export function addReadout() {
  const container = map.getContainer();
  const readCentre = () => {
    if (container.classList.contains("keyed")) showValues(patchUnder(map.getCenter()));
  };
  const useKeys = () => {
    container.classList.add("keyed");
    readCentre();
  };
  map.on("mousemove click", (event) => {
    container.classList.remove("keyed");
    showValues(patchUnder(event.latlng));
  });
  map.on("dragstart", () => container.classList.remove("keyed"));
  container.addEventListener("blur", () => container.classList.remove("keyed"));
  map.on("movestart mouseout", () => showValues(-1));
  map.on("moveend", readCentre);
  container.addEventListener("keyup", ({ key }) => {
    if (key === "Tab") useKeys();
  });
  map.on("keypan", useKeys);
}

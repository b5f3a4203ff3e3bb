// The values of the patch under the pointer or, for the keyboard, under the cross in the middle.
import { byId, element } from "./dom.js";
import { arrays, data, map, xs, ys } from "./slide.js";

const rounded = (value) => Number(Number(value.toFixed(2)).toPrecision(3));
const signed = (value) => `${rounded(value) > 0 ? "+" : ""}${rounded(value)}`;
export const percent = (value) => `${(100 * value).toFixed(value > 0.01 && value < 0.99 ? 0 : 1)}%`;
// Each is in the units of its layer's legend.
const ROWS = {
  probability: (name, value) => [`Probability of ${name}`, percent(value)],
  score: (name, value) => [`Score for ${name}`, signed(value)],
  evidence: (name, value) => [`Evidence on ${name}`, signed(value)],
  weight: (_, value) => ["Weight", `${rounded(value)}× an even share`],
};

// Of overlapping patches, the one whose centre is nearest.
function patchUnder({ lng, lat }) {
  const half = data.footprint / 2;
  let [nearest, least] = [-1, half];
  for (let patch = 0; patch < xs.length; patch++) {
    const distance = Math.max(Math.abs(xs[patch] + half - lng), Math.abs(ys[patch] + half + lat));
    if (distance <= least) [nearest, least] = [patch, distance];
  }
  return nearest;
}

export function showValues(patch) {
  byId("values").hidden = patch < 0;
  if (patch < 0) return;
  const chosen = data.classes[byId("class").selectedIndex];
  const rows = [chosen, ...data.classes.filter((other) => other !== chosen)].flatMap((output) =>
    output.layers
      .filter(({ kind }) => output === chosen || kind === "probability")
      .map(({ kind, raw }) => ROWS[kind](output.name, arrays[raw][patch])),
  );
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
  map.on("dragstart blur", () => container.classList.remove("keyed"));
  map.on("movestart mouseout", () => showValues(-1));
  map.on("moveend", readCentre);
  container.addEventListener("keyup", ({ key }) => /^(Arrow|Tab)/.test(key) && useKeys());
}

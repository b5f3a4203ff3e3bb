// The lesions' outlines, and stepping through them.
import { onKey } from "./dom.js";
import { at, data, map, patchZoom } from "./slide.js";

const MOST_NUMBERED = 10;
const STYLE = { pane: "lesions", color: "#0a1e0f", weight: 1.5, interactive: false };

export const findingRows = [...document.querySelectorAll("#findings tbody tr")];
export const outlines = data.lesions.map(({ polygons }) =>
  L.polyline(
    polygons.flat().map((ring) => ring.map(([x, y]) => at(x, y))),
    STYLE,
  ),
);
export let current = -1;

export function chooseFinding(index) {
  current = index;
  findingRows.forEach((row, place) => {
    row.classList.toggle("current", place === index);
  });
}

export function goToFinding(index) {
  chooseFinding(index);
  findingRows[index].scrollIntoView({ block: "nearest" });
  map.fitBounds(outlines[index].getBounds().pad(0.3), { maxZoom: patchZoom, animate: false });
}

function addNumber(outline, number) {
  const top = outline
    .getLatLngs()
    .flat()
    .reduce((best, point) => (point.lat > best.lat ? point : best));
  const icon = L.divIcon({
    className: "lesion-number",
    html: String(number),
    iconSize: [24, 18],
    iconAnchor: [12, 20],
  });
  L.marker(top, { pane: "lesions", icon, interactive: false, keyboard: false }).addTo(map);
}

export function addFindings() {
  outlines.forEach((outline, index) => {
    outline.addTo(map);
    findingRows[index].querySelector("button").onclick = () => goToFinding(index);
    if (index < MOST_NUMBERED) addNumber(outline, index + 1);
  });
  if (outlines.length) onKey("f", () => goToFinding((current + 1) % outlines.length));
}

// The lesions' outlines, and stepping through them.
import { byId, onKey } from "./dom.js";
import { data, goTo, map, ringsOf } from "./slide.js";

const MOST_NUMBERED = 10;
const STYLE = { pane: "lesions", color: "#0a1e0f", weight: 1.5, interactive: false };
// A dark line alone is lost on dense tissue.
const HALO = { ...STYLE, color: "#fff", weight: 4 };

export const findingRows = [...document.querySelectorAll("#findings tbody tr")];
export const findingKey = (index) =>
  `${data.modelId} ${data.lesions[index].peak.join(" ")} ${data.lesions[index].name}`;
export const outlines = data.lesions.map(({ polygons }) => L.polyline(ringsOf(polygons), STYLE));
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
  goTo(outlines[index], data.lesions[index].zoom);
}

// Candidates are outlined only while their list is open.
function addCandidates(list) {
  const dashed = { ...STYLE, dashArray: "4 6" };
  const group = L.layerGroup();
  list.querySelectorAll("button").forEach((button, index) => {
    const rings = ringsOf(data.candidates[index].polygons);
    const outline = L.polyline(rings, dashed);
    group.addLayer(L.polyline(rings, { ...HALO, dashArray: "4 6" })).addLayer(outline);
    button.onclick = () => goTo(outline, data.candidates[index].zoom);
  });
  list.ontoggle = () => (list.open ? group.addTo(map) : group.remove());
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
    L.polyline(outline.getLatLngs(), HALO).addTo(map);
    outline.addTo(map);
    findingRows[index].querySelector("button").onclick = () => goToFinding(index);
    if (index < MOST_NUMBERED) addNumber(outline, index + 1);
  });
  if (data.candidates.length) addCandidates(byId("candidates"));
  if (outlines.length) onKey("f", () => goToFinding((current + 1) % outlines.length));
}

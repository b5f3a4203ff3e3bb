// The findings' outlines, and stepping through them. The lesions come first, then the candidates.
import { byId, onKey } from "./dom.js";
import { at, data, goTo, map, ringsOf } from "./slide.js";

const MOST_NUMBERED = 10;
const STYLE = { pane: "lesions", color: "#0a1e0f", weight: 1.5, interactive: false };
// A dark line alone is lost on dense tissue.
const HALO = { color: "#fff", weight: 4 };
const CURRENT_HALO = { color: "#00e5ff", weight: 6 };
const candidateList = byId("candidates");

export const findings = [...data.lesions, ...data.candidates];
export const findingRows = [...document.querySelectorAll("#findings tbody tr")];
export const findingKey = (index) =>
  `${data.modelId} ${findings[index].peak.join(" ")} ${findings[index].name}`;
export const isCandidate = (index) => index >= data.lesions.length;
// Candidates are listed and outlined only while their list is open.
export const isListed = (index) => !isCandidate(index) || candidateList.open;
export const dashesOf = (index) => (isCandidate(index) ? "4 6" : null);
export const outlines = findings.map(({ polygons }, index) =>
  L.polyline(ringsOf(polygons), { ...STYLE, dashArray: dashesOf(index) }),
);
const halos = outlines.map((outline, index) =>
  L.polyline(outline.getLatLngs(), { ...STYLE, ...HALO, dashArray: dashesOf(index) }),
);
// The finding whose row and outline are highlighted, and the last one that the reader went to.
// Either may be -1.
export let current = -1;
export let visited = -1;

export function listFinding(index) {
  if (isCandidate(index)) candidateList.open = true;
}

export function chooseFinding(index) {
  current = index;
  findingRows.forEach((row, place) => {
    row.classList.toggle("current", place === index);
    halos[place].setStyle(place === index ? CURRENT_HALO : HALO);
  });
}

export function goToFinding(index) {
  visited = index;
  listFinding(index);
  chooseFinding(index);
  findingRows[index].scrollIntoView({ block: "nearest" });
  goTo(outlines[index], findings[index].zoom);
}

function goToNext() {
  const next = visited + 1;
  goToFinding(next < findings.length && isListed(next) ? next : 0);
}

function numberMarker(index) {
  const top = at(...findings[index].numberPlace);
  const icon = L.divIcon({
    className: "lesion-number",
    html: String(index + 1),
    iconSize: [24, 18],
    iconAnchor: [12, 20],
  });
  return L.marker(top, { pane: "lesions", icon, interactive: false, keyboard: false });
}

export function addFindings() {
  const ofCandidates = L.layerGroup();
  findingRows.forEach((row, index) => {
    const group = isCandidate(index) ? ofCandidates : map;
    group.addLayer(halos[index]).addLayer(outlines[index]);
    if (index < MOST_NUMBERED) group.addLayer(numberMarker(index));
    row.querySelector("button").onclick = () => goToFinding(index);
  });
  if (candidateList) {
    candidateList.ontoggle = () =>
      candidateList.open ? ofCandidates.addTo(map) : ofCandidates.remove();
    candidateList.ontoggle();
  }
  if (findings.length) onKey("f", goToNext);
}

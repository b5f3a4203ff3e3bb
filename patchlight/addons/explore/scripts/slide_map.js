// The map: a dot for each slide, coloured by a column.
import { byId, element } from "../../../heatmaps/scripts/dom.js";
import { cohort, keyButton, press } from "./cohort.js";
import { openSlide } from "./slide_dialog.js";

const OTHER = "#c4c8cd";
const inSvg = (tag) => document.createElementNS(byId("map").namespaceURI, tag);
const radius = Math.min(1.6, Math.max(0.35, 20 / Math.sqrt(cohort.slides.length)));

const dots = cohort.slides.map(({ map: [cx, cy] }, row) => {
  const dot = inSvg("circle");
  for (const [name, value] of Object.entries({ cx: 100 * cx, cy: 100 * cy, r: radius })) {
    dot.setAttribute(name, value);
  }
  dot.append(inSvg("title"));
  dot.onclick = () => openSlide(row);
  byId("map").append(dot);
  return dot;
});

function pickOut(column, place, button) {
  const wasPicked = button.ariaPressed === "true";
  press(byId("legend"), wasPicked ? null : button);
  for (const [row, dot] of dots.entries()) {
    dot.classList.toggle("dim", !wasPicked && column.of[row] !== place);
  }
}

function colourBy(column) {
  const sizes = new Map([...column.values.keys(), null].map((place) => [place, 0]));
  const nameOf = (place) => column.values[place] ?? "unknown";
  for (const [row, dot] of dots.entries()) {
    const place = column.of[row];
    sizes.set(place, sizes.get(place) + 1);
    dot.setAttribute("class", place === null ? "unknown" : "");
    dot.setAttribute("fill", column.colours[place] ?? OTHER);
    dot.firstChild.textContent = `${cohort.slides[row].slide}: ${nameOf(place)}`;
  }
  byId("legend").replaceChildren();
  for (const [place, size] of [...sizes].filter(([, size]) => size)) {
    const colour = place === null ? "none" : (column.colours[place] ?? OTHER);
    const pick = (event) => pickOut(column, place, event.currentTarget);
    byId("legend").append(keyButton(colour, nameOf(place), size, pick));
  }
}

export function drawMap() {
  const choice = byId("colouring");
  choice.append(...cohort.columns.map((column) => element("option", {}, column.name)));
  choice.onchange = () => colourBy(cohort.columns[choice.selectedIndex]);
  choice.onchange();
}

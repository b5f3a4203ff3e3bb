// The slides of explore.html, and the parts that its map and its viewer share.
import { byId, element } from "../../../heatmaps/scripts/dom.js";

export const cohort = JSON.parse(byId("cohort").textContent);
export const rowOf = new Map(cohort.slides.map((slide, row) => [slide.slide, row]));

// A line of a legend: a colour, a name and a number.
export function keyButton(colour, name, number, onclick) {
  const swatch = element("span", { className: "swatch" });
  swatch.style.background = colour;
  const aside = element("span", { className: "quiet" }, number);
  return element("button", { onclick }, swatch, name, aside);
}

export function press(list, pressed) {
  for (const button of list.children) button.ariaPressed = String(button === pressed);
}

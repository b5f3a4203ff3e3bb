// A read-only view of the readers' reviews of this slide.
import { byId, element, fill } from "./dom.js";
import { findingKey, findingRows, listFinding } from "./findings.js";
import { goTo, map, regionOutline } from "./slide.js";

const drawn = L.layerGroup().addTo(map);

function regionButton({ name, colour, polygons }) {
  const outline = regionOutline(polygons, { color: colour, dashArray: "8 6" }).addTo(drawn);
  const onclick = () => goTo(outline);
  const button = element("button", { onclick, title: "Go to this region" }, name || "no class");
  button.style.borderColor = colour;
  return button;
}

function readersItem({ name, said, comments, regions }) {
  return element(
    "article",
    {},
    element("p", {}, element("b", {}, name), `: ${said}`),
    ...comments.map((text) => element("p", {}, element("q", {}, text))),
    ...regions.map(regionButton),
  );
}

function showJudgements(readers) {
  for (const row of document.querySelectorAll("#findings .judged")) row.remove();
  findingRows.forEach((row, index) => {
    const said = readers
      .filter(({ findings }) => findings[findingKey(index)])
      .map(({ name, findings }) => `${findings[findingKey(index)]} by ${name}`);
    const cell = element("td", { colSpan: 9 }, said.join("; "));
    if (!said.length) return;
    row.after(element("tr", { className: "judged" }, cell));
    listFinding(index);
  });
}

// The reader `ownId` has their own work in the page's controls.
export function showReadersWork({ cautions = [], note = "", readers = [] } = {}, ownId = null) {
  const others = readers.filter(({ id }) => id !== ownId);
  byId("readers").hidden = !others.length && !cautions.length;
  fill(byId("readers"), [cautions, note, others], () => {
    drawn.clearLayers();
    showJudgements(others);
    const dispute = element("span", { className: "dispute" }, note);
    return [
      element("h2", { hidden: !others.length }, note ? "Reviews: " : "Reviews", dispute),
      ...others.map(readersItem),
      ...cautions.map((text) => element("p", { className: "caution" }, text)),
    ];
  });
}

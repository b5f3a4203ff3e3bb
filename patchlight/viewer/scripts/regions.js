// The regions that readers have marked, on the map and as a list.
import { byId, element, onKey } from "../../heatmaps/scripts/dom.js";
import { recall, remember } from "../../heatmaps/scripts/memory.js";
import { at, map, patchZoom } from "../../heatmaps/scripts/slide.js";
import { toggleDrawing } from "./drawing.js";
import { changes, reader, uuid } from "./journal.js";
import { site } from "./site.js";
import { record, shifted, visible } from "./slide_review.js";

// None is a colour of the heatmap.
const COLOURS = ["#0033cc", "#d50000", "#000000", "#ff7700", "#7a00cc", "#00707a"];
const KEY = `region-class:${site.id}`;
const drawn = L.layerGroup();

function regionItem({ key, of_class: name, polygons, reader: author }) {
  const place = [...byId("region-class").options].findIndex(({ value }) => value === name);
  const color = COLOURS[place % COLOURS.length] ?? "#555555";
  const points = shifted(polygons, 1).map((rings) =>
    rings.map((ring) => ring.map(([x, y]) => at(x, y))),
  );
  const style = { pane: "regions", color, weight: 2.5, fill: false, interactive: false };
  const outline = L.polygon(points, style).addTo(drawn);
  const onclick = () =>
    map.fitBounds(outline.getBounds().pad(0.3), { maxZoom: patchZoom, animate: false });
  const item = element(
    "li",
    {},
    element("button", { onclick, className: "link" }, name || "no class"),
  );
  item.style.borderColor = color;
  const remove = element(
    "button",
    { onclick: () => record("region", { key }), className: "remove" },
    "Remove",
  );
  item.append(author === reader.name ? remove : ` by ${author}`);
  return item;
}

function show() {
  drawn.clearLayers();
  byId("regions").replaceChildren(...visible("region").map(regionItem));
}

function showDrawing(isDrawing) {
  byId("draw").setAttribute("aria-pressed", isDrawing);
  byId("how-to-draw").hidden = !isDrawing;
}

function draw() {
  showDrawing(true);
  toggleDrawing((ring) => {
    showDrawing(false);
    if (ring)
      record("region", {
        key: uuid(),
        of_class: byId("region-class").value,
        polygons: shifted([[ring]], -1),
      });
  });
}

export function addRegions() {
  const list = byId("region-class");
  list.value = recall(KEY) ?? list.value;
  list.selectedIndex = Math.max(list.selectedIndex, 0);
  list.onchange = () => [remember(KEY, list.value), list.blur()];
  byId("draw").onclick = draw;
  onKey("m", draw);
  drawn.addTo(map);
  changes.addEventListener("change", show);
  show();
}

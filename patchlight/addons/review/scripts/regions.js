// The regions that the reader has annotated, on the map and as a list.
import { byId, element, fill, once, onKey } from "../../../heatmaps/scripts/dom.js";
import { recall, remember } from "../../../heatmaps/scripts/memory.js";
import { goTo, map, regionOutline, shifted } from "../../../heatmaps/scripts/slide.js";
import { toggleDrawing } from "./drawing.js";
import { changes, uuid } from "./journal.js";
import { outlineFault } from "./outlines.js";
import { site } from "./site.js";
import { readersEntries, record } from "./slide_review.js";

const KEY = `region-class:${site.id}`;
const CLASSES = site.region_colours.map(([name]) => name);
const plain = (name) => name.toLowerCase().replace(/\s/g, "");
const colours = new Map(site.region_colours.map(([name, colour]) => [plain(name), colour]));
const drawn = L.layerGroup();

function classList({ key, of_class: name, polygons }, number) {
  const options = [...new Set([...CLASSES, name])].map((value) =>
    element("option", { value, selected: value === name }, value || "no class"),
  );
  const onchange = ({ target }) => {
    record("the region's class", { kind: "region", key, of_class: target.value, polygons });
    byId("regions").querySelectorAll("select")[number - 1].focus();
  };
  return element("select", { onchange, ariaLabel: `The class of region ${number}` }, ...options);
}

function regionItem(region, place) {
  const color = colours.get(plain(region.of_class)) ?? site.other_colour;
  const outline = regionOutline(region.polygons, { color }).addTo(drawn);
  const remove = once(() => record("removing the region", { kind: "region", key: region.key }));
  const item = element(
    "li",
    {},
    element("button", { onclick: () => goTo(outline), className: "link" }, `Region ${place + 1}`),
    classList(region, place + 1),
    element("button", { onclick: remove, className: "link remove" }, "Remove"),
  );
  item.style.borderColor = color;
  return item;
}

function show() {
  const regions = readersEntries("region");
  const ids = regions.map(({ id }) => id);
  fill(byId("regions"), ids, () => {
    drawn.clearLayers();
    return regions.map(regionItem);
  });
}

function showDrawing(isDrawing, fault = "") {
  byId("draw").setAttribute("aria-pressed", isDrawing);
  byId("drawing").hidden = !isDrawing;
  const textContent = fault ? `That outline is not kept: ${fault}.` : "";
  Object.assign(byId("not-kept"), { textContent, hidden: !fault });
}

function draw() {
  showDrawing(true);
  toggleDrawing((ring) => {
    const fault = ring ? outlineFault(ring, 2 ** -map.getZoom()) : "";
    showDrawing(false, fault);
    if (!ring || fault) return;
    const area = { of_class: byId("region-class").value, polygons: shifted([[ring]], -1) };
    record("annotating the region", { kind: "region", key: uuid(), ...area });
    byId("regions").scrollTop = byId("regions").scrollHeight;
  });
}

export function addRegions() {
  const list = byId("region-class");
  list.value = recall(KEY) ?? list.value;
  list.selectedIndex = Math.max(list.selectedIndex, 0);
  list.onchange = () => remember(KEY, list.value);
  byId("draw").onclick = draw;
  onKey("m", draw);
  map.on("movestart", () => {
    byId("not-kept").hidden = true;
  });
  drawn.addTo(map);
  changes.addEventListener("change", show);
  show();
}

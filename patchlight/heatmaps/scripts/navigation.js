// Navigation: the whole-slide view, a locator, a scale bar, keys, and the position across a reload.
import { byId, element, onKey } from "./dom.js";
import { recall, remember } from "./memory.js";
import { at, data, map, overviewUrl, slideBox } from "./slide.js";

const STILL = { animate: false };
const PRINTED_SIZE = "width: 680px; height: 520px";
const ARROWS = { arrowleft: [-80, 0], arrowright: [80, 0], arrowup: [0, -80], arrowdown: [0, 80] };
const LEGEND_PX = [235, 100];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Where the legend would hide a corner of the slide, the slide goes beside it or under it.
function showWholeSlide() {
  map.fitBounds(slideBox, STILL);
  const corner = map.latLngToContainerPoint(slideBox.getNorthEast());
  const [width, height] = LEGEND_PX;
  if (!byId("key") || corner.y > height || corner.x < map.getSize().x - width) return map;
  const isBeside =
    map.getBoundsZoom(slideBox, false, [width, 0]) >=
    map.getBoundsZoom(slideBox, false, [0, height]);
  const padding = isBeside ? { paddingBottomRight: [width, 0] } : { paddingTopLeft: [0, height] };
  return map.fitBounds(slideBox, { ...STILL, ...padding });
}

function addControl(position, content) {
  L.DomEvent.disableClickPropagation(content);
  Object.assign(L.control({ position }), { onAdd: () => content }).addTo(map);
}

// A place is kept for its `owner` alone, since it would show a blind reader where another looked.
function keepPlace(owner) {
  const key = `place:${owner}:${data.modelId}:${data.slide}`;
  const place = recall(key, "sessionStorage");
  showWholeSlide().setMinZoom(Math.min(map.getZoom() - 1, 0));
  if (place) map.setView(place.centre, place.zoom, STILL);
  map.on("moveend", () => {
    const { lat, lng } = map.getCenter();
    const centre = L.latLng(
      clamp(lat, slideBox.getSouth(), slideBox.getNorth()),
      clamp(lng, slideBox.getWest(), slideBox.getEast()),
    );
    remember(key, { centre, zoom: map.getZoom() }, "sessionStorage");
    const beyondPx = Math.hypot(centre.lat - lat, centre.lng - lng) * 2 ** map.getZoom();
    if (beyondPx > 2) map.panTo(centre, STILL);
  });
}

function addLocator() {
  const [left, top] = data.overview.origin;
  const [width, height] = data.overview.size;
  const picture = element("img", { src: overviewUrl, alt: "", draggable: false });
  const frame = element("div");
  const locator = element("div", { className: "locator" }, picture, frame);
  locator.onclick = (event) => {
    const box = picture.getBoundingClientRect();
    const x = (event.clientX - box.x) / box.width;
    const y = (event.clientY - box.y) / box.height;
    map.panTo(at(left + x * width, top + y * height), STILL);
  };
  const update = () => {
    const seen = map.getBounds();
    locator.hidden = seen.contains(slideBox);
    Object.assign(frame.style, {
      left: `${(100 * (seen.getWest() - left)) / width}%`,
      top: `${(100 * (-seen.getNorth() - top)) / height}%`,
      width: `${(100 * (seen.getEast() - seen.getWest())) / width}%`,
      height: `${(100 * (seen.getNorth() - seen.getSouth())) / height}%`,
    });
  };
  addControl("bottomright", locator);
  map.on("move", update);
  update();
}

function addScaleBar() {
  const label = element("span");
  const bar = element("div");
  const update = () => {
    const micronsPerPixel = data.mpp / 2 ** map.getZoom();
    const longest = 180 * micronsPerPixel;
    const power = 10 ** Math.floor(Math.log10(longest));
    const microns = power * [5, 2, 1].find((step) => step * power <= longest);
    label.textContent = microns >= 1000 ? `${microns / 1000} mm` : `${microns} µm`;
    bar.style.width = `${microns / micronsPerPixel}px`;
  };
  addControl("bottomleft", element("div", { className: "scale-bar" }, label, bar));
  map.on("zoomend", update);
  update();
}

function toggleSidebar() {
  const isFolded = byId("slide").classList.toggle("folded");
  byId("fold").textContent = isFolded ? "Show panel" : "Hide panel";
  byId("fold").setAttribute("aria-expanded", !isFolded);
  map.invalidateSize(STILL);
}

// The map takes the paper's size before the page is laid out, so that all that was seen is printed.
function fitWhenPrinted() {
  let before;
  addEventListener("beforeprint", () => {
    before = [map.getCenter(), map.getZoom()];
    const seen = map.getBounds();
    map.getContainer().style.cssText += PRINTED_SIZE;
    map.invalidateSize(STILL).fitBounds(seen.contains(slideBox) ? slideBox : seen, STILL);
  });
  addEventListener("afterprint", () => {
    Object.assign(map.getContainer().style, { width: "", height: "" });
    map.invalidateSize(STILL).setView(...before, STILL);
  });
}

function addKeys() {
  // A list or slider keeps the arrows only for someone who came to it by the keyboard.
  let tabbedTo;
  addEventListener("keyup", ({ key, target }) => {
    if (key === "Tab") tabbedTo = target;
  });
  addEventListener("pointerdown", () => {
    tabbedTo = null;
  });
  for (const [key, step] of Object.entries(ARROWS)) {
    const pan = ({ target }) => {
      if (target === tabbedTo && target.matches("select, [type=range]")) return false;
      map.panBy(step, STILL).fire("keypan");
      return true;
    };
    onKey(key, pan, { repeats: true });
  }
  for (const key of "+=") onKey(key, () => map.zoomIn());
  for (const key of "-_") onKey(key, () => map.zoomOut());
  onKey("0", showWholeSlide);
  // A letter would otherwise choose from the list that has the focus, such as "normal" for N.
  addEventListener("keydown", (event) => {
    const isLetter = /^\S$/.test(event.key) && !(event.ctrlKey || event.metaKey || event.altKey);
    if (isLetter && event.target.matches("select")) event.preventDefault();
  });
}

export function addNavigation(owner = "") {
  keepPlace(owner);
  addLocator();
  if (data.mpp) addScaleBar();
  fitWhenPrinted();
  byId("whole").onclick = showWholeSlide;
  byId("fold").onclick = toggleSidebar;
  addKeys();
}

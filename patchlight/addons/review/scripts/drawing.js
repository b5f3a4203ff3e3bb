// Drawing one outline: by dragging around it, or corner by corner with clicks or the space bar.
import { byId, onKey } from "../../../heatmaps/scripts/dom.js";
import { map } from "../../../heatmaps/scripts/slide.js";

const DRAG_PX = 3;
const CLOSING_PX = 10;
// A finger wobbles as it taps, and a stroke that stays this near its start is still one corner.
const TAP_PX = 16;
const container = map.getContainer();
const line = L.polyline([], { pane: "regions", color: "#0b5cad", weight: 2, interactive: false });
const start = L.circleMarker([0, 0], { ...line.options, radius: 4 });
let onEnd = null;
let stroke = 0;
// Fires "change" when an outline begins or ends, or gains or loses a corner.
export const drawingChanges = new EventTarget();
export const isDrawing = () => Boolean(onEnd);
export const hasCorners = () => isDrawing() && line.getLatLngs().length > 0;

function setCorners(corners) {
  line.setLatLngs(corners);
  if (corners.length) start.setLatLng(corners[0]).addTo(map);
  else start.remove();
  drawingChanges.dispatchEvent(new Event("change"));
}

const addCorner = (corner) => setCorners([...line.getLatLngs(), corner]);
export const removeLastCorner = () => setCorners(line.getLatLngs().slice(0, -1));

const pixelsFrom = (latlng, event) =>
  map.latLngToContainerPoint(latlng).distanceTo(map.mouseEventToContainerPoint(event));

function end(ring) {
  const done = onEnd;
  onEnd = null;
  line.remove();
  container.classList.remove("drawing");
  setCorners([]);
  map.dragging.enable();
  map.doubleClickZoom.enable();
  done(ring?.map(({ lng, lat }) => [lng, -lat]));
}

container.addEventListener("pointerdown", (event) => {
  if (!onEnd || event.button || event.target.closest(".leaflet-control")) return;
  // A second finger means a pinch, and not a line.
  if (!event.isPrimary) {
    setCorners(line.getLatLngs().slice(0, -stroke || undefined));
    stroke = 0;
    return;
  }
  event.preventDefault();
  const ring = line.getLatLngs();
  const isAtAnEnd =
    ring.length >= 3 &&
    [ring[0], ring.at(-1)].some((point) => pixelsFrom(point, event) < CLOSING_PX);
  if (isAtAnEnd) return end(ring);
  container.setPointerCapture(event.pointerId);
  addCorner(map.mouseEventToLatLng(event));
  stroke = 1;
});

container.addEventListener("pointermove", (event) => {
  if (!hasCorners() || !stroke) return;
  if (pixelsFrom(line.getLatLngs().at(-1), event) < (stroke > 1 ? DRAG_PX : TAP_PX)) return;
  line.addLatLng(map.mouseEventToLatLng(event));
  stroke += 1;
});

container.addEventListener("pointerup", () => {
  if (onEnd && stroke > 3) end(line.getLatLngs());
  stroke = 0;
});

onKey(" ", () => isDrawing() && addCorner(map.getCenter()));
onKey("enter", () => isDrawing() && end(line.getLatLngs()));
// An outline is no entry until it is finished, so leaving the page would lose it.
addEventListener("beforeunload", (event) => {
  if (onEnd && line.getLatLngs().length >= 3) event.preventDefault();
});
byId("finish").onclick = () => end(line.getLatLngs());
byId("cancel").onclick = () => end(null);
onKey("escape", () => isDrawing() && end(null));

// `done` gets the ring's level-0 points, or nothing if the reader gave up. A second call gives up.
export function toggleDrawing(done) {
  if (onEnd) return end(null);
  onEnd = done;
  line.addTo(map);
  setCorners([]);
  container.classList.add("drawing");
  container.focus();
  map.dragging.disable();
  map.doubleClickZoom.disable(); // Two quick corners would count as one.
}

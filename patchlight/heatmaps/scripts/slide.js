// The slide's data and its map. At zoom 0 a screen pixel is a level-0 pixel; each step halves that.
import { byId } from "./dom.js";

export const CLOSEST_ZOOM = 2;
const PATCH_ON_SCREEN_PX = 400;

// Reads an array that `_Arrays` in page.py has packed.
async function unpack({ type, data: text }) {
  const Kind = { int32: Int32Array, float32: Float32Array, uint8: Uint8Array }[type];
  const letters = atob(text);
  const packed = new Uint8Array(letters.length);
  for (let i = 0; i < packed.length; i++) packed[i] = letters.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const width = Kind.BYTES_PER_ELEMENT;
  const length = planes.length / width;
  const bytes = new Uint8Array(planes.length);
  for (let i = 0; i < bytes.length; i++)
    bytes[i] = planes[(i % width) * length + Math.floor(i / width)];
  return new Kind(bytes.buffer);
}

export const data = JSON.parse(byId("data").textContent);
export const arrays = await Promise.all(data.arrays.map(unpack));
export const xs = arrays[data.x];
export const ys = arrays[data.y];
export const overviewUrl = byId("overview").src;
byId("unstarted").remove();

export const at = (x, y) => L.latLng(-y, x);
export const box = (x, y, width, height) => L.latLngBounds(at(x, y), at(x + width, y + height));
export const slideBox = box(...data.overview.origin, ...data.overview.size);
export const patchBox = (patch) => box(xs[patch], ys[patch], data.footprint, data.footprint);
export const patchZoom = Math.min(
  Math.round(Math.log2(PATCH_ON_SCREEN_PX / data.footprint)),
  CLOSEST_ZOOM,
);

export const map = L.map("map", {
  crs: L.CRS.Simple,
  minZoom: -16,
  maxZoom: CLOSEST_ZOOM,
  zoomSnap: 0.25,
  attributionControl: false,
  fadeAnimation: false,
  keyboard: false,
});
for (const [pane, zIndex] of Object.entries({
  overview: 100,
  unscored: 440,
  heat: 450,
  lesions: 460,
  regions: 470,
})) {
  map.createPane(pane).style.zIndex = zIndex;
}

export const ringsOf = (polygons) => polygons.flat().map((ring) => ring.map(([x, y]) => at(x, y)));

// Reviews count from the corner of the slide's bounds, as QuPath does.
export function shifted(polygons, sign) {
  const point = ([x, y]) => [
    Math.round(x + sign * data.corner[0]),
    Math.round(y + sign * data.corner[1]),
  ];
  return polygons.map((rings) => rings.map((ring) => ring.map(point)));
}

export function goTo(outline, closest) {
  const maxZoom = Math.min(closest ?? patchZoom, patchZoom);
  map.fitBounds(outline.getBounds().pad(0.3), { maxZoom, animate: false });
}

export function regionOutline(polygons, style) {
  const plain = { pane: "regions", weight: 2.5, fill: false, interactive: false };
  return L.polygon(ringsOf(shifted(polygons, 1)), { ...plain, ...style });
}

// For scripts that drive the page, and for the browser's console.
Object.assign(window, { map, at });

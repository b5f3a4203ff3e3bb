"use strict";
// At zoom 0 a screen pixel is a level-0 pixel, and each step down halves that.
const TILE_PX = 256;
const CLOSEST_ZOOM = 2;
const PATCH_ON_SCREEN_PX = 400;
const MOST_NUMBERED = 10;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const at = (x, y) => L.latLng(-y, x);
const box = (x, y, width, height) => L.latLngBounds(at(x, y), at(x + width, y + height));
const slideBox = box(...data.overview.origin, ...data.overview.size);
const map = L.map("map", {
  crs: L.CRS.Simple, minZoom: -16, maxZoom: CLOSEST_ZOOM, zoomSnap: 0.25,
  attributionControl: false, fadeAnimation: false,
});
let arrays = [];
const tissue = Object.assign(new Image(), { src: data.tissue.url });

const chosenClass = () => data.classes[byId("class").selectedIndex];
const chosenLayer = () => chosenClass().layers[byId("layer").selectedIndex];
const patchBox = (patch) => box(arrays[data.x][patch], arrays[data.y][patch], data.footprint, data.footprint);
const patchZoom = () => Math.min(Math.round(Math.log2(PATCH_ON_SCREEN_PX / data.footprint)), CLOSEST_ZOOM);
const measurement = (name) => data.measurements.find((one) => one.name === name);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

async function unpack({ type, data: text }) {
  const Kind = { int32: Int32Array, float32: Float32Array, uint8: Uint8Array }[type];
  const packed = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const width = Kind.BYTES_PER_ELEMENT, length = planes.length / width;
  return new Kind(planes.map((_, i) => planes[(i % width) * length + Math.floor(i / width)]).buffer);
}

// The sum and the number of the patches over each pixel of a tile, so that overlaps are averaged.
function accumulate(tile, values) {
  const sums = new Float32Array(TILE_PX ** 2), counts = new Uint16Array(TILE_PX ** 2);
  const scale = 2 ** tile.z, side = data.footprint * scale, xs = arrays[data.x], ys = arrays[data.y];
  const span = (start) => {
    const first = Math.round(start);
    return [Math.max(first, 0), Math.min(Math.max(Math.round(start + side), first + 1), TILE_PX)];
  };
  for (let patch = 0; patch < values.length; patch++) {
    const x = xs[patch] * scale - tile.x * TILE_PX, y = ys[patch] * scale - tile.y * TILE_PX;
    if (x > TILE_PX || y > TILE_PX || x + side < -1 || y + side < -1) continue;
    const [left, right] = span(x), [top, bottom] = span(y);
    for (let row = top; row < bottom; row++) {
      for (let pixel = row * TILE_PX + left; pixel < row * TILE_PX + right; pixel++) {
        sums[pixel] += values[patch];
        counts[pixel] += 1;
      }
    }
  }
  return { sums, counts };
}

function drawTile(tile) {
  const layer = chosenLayer(), colours = arrays[layer.colours];
  const least = byId("threshold").value * 2.55 - 0.5;
  const { sums, counts } = accumulate(tile, arrays[layer.values]);
  const image = new ImageData(TILE_PX, TILE_PX);
  counts.forEach((count, pixel) => {
    const value = Math.round(sums[pixel] / count);
    const strength = layer.isSigned ? Math.abs(2 * value - 255) : value;
    if (!count || strength < least) return;
    image.data.set(colours.subarray(4 * value, 4 * value + 4), 4 * pixel);
  });
  const canvas = Object.assign(element("canvas"), { width: TILE_PX, height: TILE_PX });
  const context = canvas.getContext("2d");
  context.putImageData(image, 0, 0);
  clipToTissue(context, tile);
  return canvas;
}

function clipToTissue(context, tile) {
  const scale = 2 ** tile.z;
  context.setTransform(scale, 0, 0, scale, -tile.x * TILE_PX, -tile.y * TILE_PX);
  context.globalCompositeOperation = "destination-in";
  context.drawImage(tissue, ...data.tissue.origin, ...data.tissue.size);
}

const Overlay = L.GridLayer.extend({ createTile: drawTile });
const overlay = new Overlay({ pane: "heat", minZoom: -16, bounds: slideBox });
const outline = L.rectangle(slideBox, { pane: "markerPane", color: "#00c8ff", fill: false, interactive: false });

function addSlide() {
  map.createPane("overview").style.zIndex = 100;
  map.createPane("heat").style.zIndex = 450;
  L.imageOverlay(data.overview.url, slideBox, { pane: "overview" }).addTo(map);
  if (data.tiles) {
    const minZoom = Math.min(0, 1 - Math.round(Math.log2(data.overview.downsample)));
    L.tileLayer(data.tiles, { minZoom, maxNativeZoom: 0, maxZoom: CLOSEST_ZOOM, bounds: slideBox }).addTo(map);
  } else {
    for (const [patch, url] of Object.entries(data.pictures)) L.imageOverlay(url, patchBox(patch)).addTo(map);
  }
  map.fitBounds(slideBox, { animate: false }).setMinZoom(Math.min(map.getZoom() - 1, 0));
}

function addLesions() {
  map.createPane("lesions").style.zIndex = 460;
  const buttons = document.querySelectorAll("#findings button");
  data.lesions.forEach((rings, index) => {
    const points = rings.map((ring) => ring.map(([x, y]) => at(x, y)));
    const line = L.polyline(points, { pane: "lesions", color: "#0a1e0f", weight: 1.5, interactive: false }).addTo(map);
    const maxZoom = patchZoom();
    buttons[index].onclick = () => map.fitBounds(line.getBounds().pad(0.3), { maxZoom, animate: false });
    if (index >= MOST_NUMBERED) return;
    const top = points.flat().reduce((best, point) => (point.lat > best.lat ? point : best));
    const icon = L.divIcon({ className: "lesion-number", html: String(index + 1), iconSize: [24, 18], iconAnchor: [12, 20] });
    L.marker(top, { pane: "lesions", icon, interactive: false, keyboard: false }).addTo(map);
  });
}

function addScaleBar() {
  const bar = element("div"), label = element("span"), control = L.control({ position: "bottomleft" });
  control.onAdd = () => Object.assign(element("div", label, bar), { className: "scale-bar" });
  const update = () => {
    const micronsPerPixel = data.mpp / 2 ** map.getZoom(), longest = 180 * micronsPerPixel;
    const power = 10 ** Math.floor(Math.log10(longest));
    const microns = power * [5, 2, 1].find((step) => step * power <= longest);
    label.textContent = microns >= 1000 ? `${microns / 1000} mm` : `${microns} µm`;
    bar.style.width = `${microns / micronsPerPixel}px`;
  };
  control.addTo(map);
  map.on("zoomend", update);
  update();
}

// Of overlapping patches, the one whose centre is nearest.
function patchUnder({ lng: x, lat }) {
  const half = data.footprint / 2, xs = arrays[data.x], ys = arrays[data.y];
  let nearest = -1, least = half;
  for (let patch = 0; patch < xs.length; patch++) {
    const distance = Math.max(Math.abs(xs[patch] + half - x), Math.abs(ys[patch] + half + lat));
    if (distance <= least) [nearest, least] = [patch, distance];
  }
  return nearest;
}

function showValues(patch) {
  byId("values").hidden = patch < 0;
  if (patch < 0) return;
  const rows = data.measurements.map(({ name, values }) => [name, arrays[values][patch].toPrecision(3)]);
  rows.push(["x, y", `${arrays[data.x][patch]}, ${arrays[data.y][patch]}`]);
  byId("values").replaceChildren(...rows.map((cells) => element("tr", ...cells.map((text) => element("td", text)))));
}

function jumpTo(patch) {
  map.setView(patchBox(patch).getCenter(), patchZoom(), { animate: false });
  outline.setBounds(patchBox(patch)).addTo(map);
  showValues(patch);
}

function patchButton(patch, rank) {
  const probability = measurement(`p_${chosenClass().name}`);
  const button = element("button", probability ? `p ${arrays[probability.values][patch].toFixed(2)}` : `#${rank + 1}`);
  if (data.pictures[patch]) button.prepend(Object.assign(element("img"), { src: data.pictures[patch], alt: "" }));
  return Object.assign(button, { title: "Go to this patch", onclick: () => jumpTo(patch) });
}

function showTopPatches() {
  const { name, top } = chosenClass();
  const [against, towards] = data.ends ? data.ends.map((end) => `towards ${end}`) : [`against ${name}`, `for ${name}`];
  const headings = { for: `Strongest ${towards}`, against: `Strongest ${against}`, attended: "Most attended" };
  const sections = Object.keys(headings).filter((side) => side in top).flatMap((side) => {
    const patches = top[side].length ? top[side].map(patchButton) : ["None"];
    return [element("h2", headings[side]), Object.assign(element("div", ...patches), { className: "patches" })];
  });
  byId("top").replaceChildren(...sections);
}

function showLayer() {
  const layer = chosenLayer(), colours = arrays[layer.colours], step = Number(byId("threshold").value);
  const [caption, canvas, ticks] = byId("legend").children;
  const strip = new ImageData(256, 1);
  strip.data.set(colours);
  canvas.getContext("2d").putImageData(strip, 0, 0);
  caption.textContent = layer.title;
  ticks.replaceChildren(...layer.ticks.map((text) => element("span", text)));
  const sign = layer.isSigned ? "±" : "";
  byId("cutoff").textContent = step ? `Coloured from ${sign}${layer.cutoffs[step]}` : "Cold tissue is left as it is";
  overlay.redraw();
}

function showOverlay() {
  overlay.setOpacity(byId("shown").checked ? byId("opacity").value / 100 : 0);
  map.getPane("lesions").hidden = !byId("shown").checked;
}

function connectControls() {
  const isAttention = data.classes[0].layers[0].kind === "weight";
  const names = { probability: "Probability", score: "Score", evidence: "Signed evidence", weight: isAttention ? "Attention" : "Weight" };
  byId("class").append(...data.classes.map(({ name }) => element("option", name)));
  byId("layer").append(...data.classes[0].layers.map(({ kind }) => element("option", names[kind])));
  byId("class").onchange = () => [showLayer(), showTopPatches()];
  byId("layer").onchange = byId("threshold").oninput = showLayer;
  byId("shown").onchange = byId("opacity").oninput = showOverlay;
  map.on("mousemove click", (event) => showValues(patchUnder(event.latlng)));
  document.addEventListener("keydown", (event) => {
    if (event.key.toLowerCase() !== "h" || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    byId("shown").click();
  });
}

async function start() {
  arrays = await Promise.all(data.arrays.map(unpack));
  await tissue.decode();
  connectControls();
  addSlide();
  addLesions();
  if (data.mpp) addScaleBar();
  overlay.addTo(map);
  showLayer();
  showOverlay();
  showTopPatches();
  document.body.dataset.ready = "true";
}

start();

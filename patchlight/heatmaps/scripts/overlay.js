// The heatmap, drawn a tile at a time from the patches' values.
import { element } from "./dom.js";
import { arrays, data, slideBox, xs, ys } from "./slide.js";

const TILE_PX = 256;
// Cells that are smaller than this on the screen are not interpolated.
const SMOOTH_FROM_PX = 7;
// The spacing divides a tile's side, so that the lines continue from tile to tile.
const HATCH_SPACING_PX = 16;

async function loadMask(src) {
  const picture = element("img", { src });
  await picture.decode();
  return createImageBitmap(picture);
}

const tissue = await loadMask(data.tissue.url);
const unscored = data.unscored && (await loadMask(data.unscored));

// A tile that holds what `draw` paints, where a mask of the whole slide is set.
function maskedTile(tile, mask, draw) {
  const canvas = element("canvas", { width: TILE_PX, height: TILE_PX });
  const context = canvas.getContext("2d");
  const scale = 2 ** tile.z;
  draw(context);
  context.setTransform(scale, 0, 0, scale, -tile.x * TILE_PX, -tile.y * TILE_PX);
  context.globalCompositeOperation = "destination-in";
  context.drawImage(mask, ...data.tissue.origin, ...data.tissue.size);
  return canvas;
}

// The weighted sum of the patches at each pixel of a tile, so that overlaps are averaged. To
// interpolate, a patch's weight falls across its edge over one cell. Without overlap a cell is a
// patch, so the weight falls from its centre to its neighbours' centres.
function accumulate(tile, values, isSmooth) {
  const sums = new Float32Array(TILE_PX ** 2);
  const weights = new Float32Array(TILE_PX ** 2);
  const scale = 2 ** tile.z;
  const side = data.footprint * scale;
  const cell = data.cell * scale;
  const reach = isSmooth && cell >= SMOOTH_FROM_PX ? cell / 2 : 0;
  const originX = tile.x * TILE_PX;
  const originY = tile.y * TILE_PX;
  const far = side + reach;
  // Along one axis, the pixels of a patch that begins at `start`. It covers at least one.
  const first = (start, margin) => Math.max(Math.round(start - margin), 0);
  const end = (start, margin) =>
    Math.min(Math.max(Math.round(start + side + margin), Math.round(start - margin) + 1), TILE_PX);
  const weight = (start, place) => {
    if (!reach) return 1;
    const insideEdge = side / 2 - Math.abs(place + 0.5 - start - side / 2);
    return Math.min(Math.max(0.5 + insideEdge / cell, 0), 1);
  };
  const squares = [];
  for (let patch = 0; patch < values.length; patch++) {
    const x = xs[patch] * scale - originX;
    const y = ys[patch] * scale - originY;
    if (x - reach > TILE_PX || y - reach > TILE_PX || x + far < -1 || y + far < -1) continue;
    const left = first(x, reach);
    const right = end(x, reach);
    for (let row = first(y, reach), bottom = end(y, reach); row < bottom; row++) {
      const ofRow = weight(y, row);
      for (let column = left; column < right; column++) {
        const share = ofRow * weight(x, column);
        sums[row * TILE_PX + column] += share * values[patch];
        weights[row * TILE_PX + column] += share;
      }
    }
    if (reach) squares.push([first(x, 0), end(x, 0), first(y, 0), end(y, 0)]);
  }
  // Smoothing reaches beyond a patch, and the colour must not.
  const covered = reach ? new Uint8Array(TILE_PX ** 2) : weights;
  for (const [left, right, top, bottom] of squares)
    for (let row = top; row < bottom && left < right; row++)
      covered.fill(1, row * TILE_PX + left, row * TILE_PX + right);
  return { sums, weights, covered };
}

// The tile's picture, or null if all of it is cold, as most are.
function renderTile(tile, layer, least) {
  const isSmooth = layer.kind === "probability";
  const { sums, weights, covered } = accumulate(tile, arrays[layer.values], isSmooth);
  const pixels = new Uint32Array(TILE_PX ** 2);
  const colours = new Uint32Array(arrays[layer.colours].buffer);
  let hasColour = false;
  for (let pixel = 0; pixel < covered.length; pixel++) {
    if (!covered[pixel]) continue;
    const value = Math.round(sums[pixel] / weights[pixel]);
    const strength = layer.isSigned ? Math.abs(2 * value - 255) : value;
    const alpha = colours[value] >>> 24;
    if (strength < least || alpha === 0) continue;
    pixels[pixel] = colours[value];
    hasColour = true;
  }
  return hasColour ? new ImageData(new Uint8ClampedArray(pixels.buffer), TILE_PX) : null;
}

const Overlay = L.GridLayer.extend({
  show(layer, percent) {
    this.layer = layer;
    this.least = percent * 2.55 - 0.5;
    this.redraw();
  },
  createTile(tile) {
    const image = renderTile(tile, this.layer, this.least);
    if (!image) return element("div");
    return maskedTile(tile, tissue, (context) => context.putImageData(image, 0, 0));
  },
});

function drawHatching(context) {
  context.fillStyle = "#c8c8c8a0";
  context.fillRect(0, 0, TILE_PX, TILE_PX);
  for (let x = 0; x <= 2 * TILE_PX; x += HATCH_SPACING_PX) {
    context.moveTo(x + 2, -2);
    context.lineTo(-2, x + 2);
  }
  Object.assign(context, { strokeStyle: "#464646", lineWidth: 2 });
  context.stroke();
}

const Hatching = L.GridLayer.extend({
  createTile: (tile) => maskedTile(tile, unscored, drawHatching),
});

const EXTENT = { minZoom: -16, bounds: slideBox };
export const overlay = new Overlay({ pane: "heat", ...EXTENT });
// Marks the tissue that was not scored, if there is any.
export const hatching = unscored && new Hatching({ pane: "unscored", ...EXTENT });

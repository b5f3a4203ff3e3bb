// The heatmap, drawn a tile at a time from the patches' values.
import { element } from "./dom.js";
import { arrays, data, slideBox, xs, ys } from "./slide.js";

const TILE_PX = 256;
const mask = element("img", { src: data.tissue.url });
const tissue = await mask.decode().then(() => createImageBitmap(mask));

// The sum and the number of the patches over each pixel of a tile, so that overlaps are averaged.
function accumulate(tile, values) {
  const [sums, counts] = [new Float32Array(TILE_PX ** 2), new Uint16Array(TILE_PX ** 2)];
  const scale = 2 ** tile.z;
  const side = data.footprint * scale;
  const span = (start) => {
    const first = Math.round(start);
    return [Math.max(first, 0), Math.min(Math.max(Math.round(start + side), first + 1), TILE_PX)];
  };
  for (let patch = 0; patch < values.length; patch++) {
    const x = xs[patch] * scale - tile.x * TILE_PX;
    const y = ys[patch] * scale - tile.y * TILE_PX;
    if (x > TILE_PX || y > TILE_PX || x + side < -1 || y + side < -1) continue;
    const [[left, right], [top, bottom]] = [span(x), span(y)];
    for (let row = top; row < bottom; row++) {
      for (let pixel = row * TILE_PX + left; pixel < row * TILE_PX + right; pixel++) {
        sums[pixel] += values[patch];
        counts[pixel] += 1;
      }
    }
  }
  return { sums, counts };
}

// The tile's picture, or null if all of it is cold, as most are.
function paint(tile, layer, least) {
  const { sums, counts } = accumulate(tile, arrays[layer.values]);
  const [pixels, colours] = [
    new Uint32Array(TILE_PX ** 2),
    new Uint32Array(arrays[layer.colours].buffer),
  ];
  let isPainted = false;
  for (let pixel = 0; pixel < counts.length; pixel++) {
    if (!counts[pixel]) continue;
    const value = Math.round(sums[pixel] / counts[pixel]);
    const strength = layer.isSigned ? Math.abs(2 * value - 255) : value;
    if (strength < least || !(colours[value] >>> 24)) continue;
    pixels[pixel] = colours[value];
    isPainted = true;
  }
  return isPainted ? new ImageData(new Uint8ClampedArray(pixels.buffer), TILE_PX) : null;
}

const Overlay = L.GridLayer.extend({
  show(layer, percent) {
    Object.assign(this, { layer, least: percent * 2.55 - 0.5 }).redraw();
  },
  createTile(tile) {
    const image = paint(tile, this.layer, this.least);
    if (!image) return element("div");
    const canvas = element("canvas", { width: TILE_PX, height: TILE_PX });
    const context = canvas.getContext("2d");
    const scale = 2 ** tile.z;
    context.putImageData(image, 0, 0);
    context.setTransform(scale, 0, 0, scale, -tile.x * TILE_PX, -tile.y * TILE_PX);
    context.globalCompositeOperation = "destination-in";
    context.drawImage(tissue, ...data.tissue.origin, ...data.tissue.size);
    return canvas;
  },
});

export const overlay = new Overlay({ pane: "heat", minZoom: -16, bounds: slideBox });

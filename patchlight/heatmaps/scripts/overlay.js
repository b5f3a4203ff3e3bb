// The heatmap, drawn a tile at a time from the patches' values.
import { element } from "./dom.js";
import { arrays, data, slideBox, xs, ys } from "./slide.js";

const TILE_PX = 256;
const tissue = element("img", { src: data.tissue.url });
await tissue.decode();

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

function paint(tile, layer, least) {
  const { sums, counts } = accumulate(tile, arrays[layer.values]);
  const image = new ImageData(TILE_PX, TILE_PX);
  const [pixels, colours] = [image.data, arrays[layer.colours]].map(
    (own) => new Uint32Array(own.buffer),
  );
  for (let pixel = 0; pixel < counts.length; pixel++) {
    const value = Math.round(sums[pixel] / counts[pixel]);
    const strength = layer.isSigned ? Math.abs(2 * value - 255) : value;
    if (counts[pixel] && strength >= least) pixels[pixel] = colours[value];
  }
  return image;
}

const Overlay = L.GridLayer.extend({
  show(layer, percent) {
    Object.assign(this, { layer, least: percent * 2.55 - 0.5 }).redraw();
  },
  createTile(tile) {
    const canvas = element("canvas", { width: TILE_PX, height: TILE_PX });
    const context = canvas.getContext("2d");
    const scale = 2 ** tile.z;
    context.putImageData(paint(tile, this.layer, this.least), 0, 0);
    context.setTransform(scale, 0, 0, scale, -tile.x * TILE_PX, -tile.y * TILE_PX);
    context.globalCompositeOperation = "destination-in";
    context.drawImage(tissue, ...data.tissue.origin, ...data.tissue.size);
    return canvas;
  },
});

export const overlay = new Overlay({ pane: "heat", minZoom: -16, bounds: slideBox });

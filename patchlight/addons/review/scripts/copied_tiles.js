// The slide's own pixels in a shared copy: cells of a pyramid, many to one JPEG file.
import { element } from "../../../heatmaps/scripts/dom.js";
import { notice, noticeWhereBlurred, sharpFrom } from "../../../heatmaps/scripts/pixels.js";
import { at, CLOSEST_ZOOM, map, slideBox } from "../../../heatmaps/scripts/slide.js";

const MOST_DECODED = 6;
const { folder, side, blocks, edge } = window.copiedCells;
// From "level/column/row" to the cell's file, and its corner in that.
const cells = new Map(
  blocks.flatMap(({ file, level, left, top, places }) =>
    places.map(([x, y]) => [`${level}/${left + x}/${top + y}`, { file, x: x * side, y: y * side }]),
  ),
);
const coarsest = blocks.reduce((most, { level }) => Math.max(most, level), 0);
const decoded = new Map();

function decode(file) {
  const picture =
    decoded.get(file) ??
    new Promise((onload, onerror) => {
      element("img", { onload, onerror, src: folder + file });
    }).then(({ target }) => createImageBitmap(target));
  decoded.delete(file);
  decoded.set(file, picture);
  if (decoded.size > MOST_DECODED) decoded.delete(decoded.keys().next().value);
  return picture;
}

// Where a tile's own level has no cell, its part of a coarser one is enlarged.
async function drawCell(canvas, { x, y, z }) {
  for (let level = -z, parts = 1; level <= coarsest; level++, parts *= 2) {
    const cell = cells.get(`${level}/${Math.floor(x / parts)}/${Math.floor(y / parts)}`);
    if (!cell) continue;
    const size = side / parts;
    const source = [cell.x + (x % parts) * size, cell.y + (y % parts) * size, size, size];
    canvas.getContext("2d").drawImage(await decode(cell.file), ...source, 0, 0, side, side);
    return;
  }
}

const Tiles = L.GridLayer.extend({
  createTile(tile, done) {
    const canvas = element("canvas", { width: side, height: side });
    drawCell(canvas, tile)
      .catch(() =>
        notice(
          "This view is not sharp, because a file of this copy is missing. Copy or unpack the whole folder.",
        ),
      )
      .then(() => done(null, canvas));
    return canvas;
  },
});

export function addTiles() {
  new Tiles({
    tileSize: side,
    minZoom: sharpFrom,
    maxNativeZoom: 0,
    maxZoom: CLOSEST_ZOOM,
    bounds: slideBox,
  }).addTo(map);
  const line = L.polyline(
    edge.map((ring) => ring.map(([x, y]) => at(x, y))),
    { color: "#59616b", weight: 1.5, dashArray: "6 6", interactive: false },
  );
  const showEdge = () => (map.getZoom() >= sharpFrom ? line.addTo(map) : line.remove());
  map.on("zoomend", showEdge);
  showEdge();
  const isSharp = ({ lng, lat }) =>
    cells.has(`0/${Math.floor(lng / side)}/${Math.floor(-lat / side)}`);
  const where = edge.length ? "inside the dashed line" : "over the tissue";
  noticeWhereBlurred(
    isSharp,
    blocks.length
      ? `This copy has full resolution only ${where}.`
      : "This copy has only an overview of this slide.",
  );
}

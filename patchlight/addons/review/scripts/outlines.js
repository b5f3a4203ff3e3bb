// Whether an outline reaches into a box, and whether one that was drawn can be a region.
import { at, slideBox } from "../../../heatmaps/scripts/slide.js";
import { site } from "./site.js";

const turn = ([ax, ay], [bx, by], [x, y]) => (bx - ax) * (y - ay) - (by - ay) * (x - ax);
const straddles = ([a, b], [c, d]) => turn(a, b, c) * turn(a, b, d) < 0;

function crossings(ring) {
  const sides = ring.map((point, place) => [point, ring.at(place - 1)]);
  let count = 0;
  for (let i = 0; i < sides.length; i++)
    for (let j = 0; j < i; j++)
      if (straddles(sides[i], sides[j]) && straddles(sides[j], sides[i])) count += 1;
  return count;
}

// No point lies `least` or more from the line between the two that are furthest apart.
function isFlat(ring, least) {
  const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
  const furthest = (from) => ring.reduce((a, b) => (distance(from, b) > distance(from, a) ? b : a));
  const a = furthest(ring[0]);
  const b = furthest(a);
  return ring.every((point) => Math.abs(turn(a, b, point)) <= least * distance(a, b));
}

// Whether any of the area inside a ring of level-0 points lies within a box of the map.
export function reachesInto(ring, box) {
  if (ring.some(([x, y]) => box.contains(at(x, y)))) return true;
  const inside = L.PolyUtil.clipPolygon(
    ring.map((point) => L.point(point)),
    L.bounds([box.getWest(), -box.getNorth()], [box.getEast(), -box.getSouth()]),
  );
  const points = inside.map(({ x, y }) => [x, y]);
  const area = points.reduce((sum, p, place) => sum + turn(points[0], points.at(place - 1), p), 0);
  return Math.abs(area) >= 1;
}

// Why the outline cannot be a region, or "". `screenPixel` is a screen pixel in level-0 pixels.
export function outlineFault(ring, screenPixel) {
  if (ring.length < 3 || isFlat(ring, Math.max(screenPixel, 1))) return "it encloses no area";
  if (!reachesInto(ring, slideBox)) return "it lies off the slide";
  const isTangled = crossings(ring) > 0.9 * site.most_crossings; // Rounding may add some.
  return isTangled ? "it crosses itself too often. Draw around the area, once" : "";
}

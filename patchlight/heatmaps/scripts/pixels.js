// The tissue under the heatmap, and a notice wherever the view is too close for it to be sharp.
import { byId } from "./dom.js";
import { box, data, map, overviewUrl, patchBox, slideBox } from "./slide.js";

// The zoom from which the overview alone is a blur.
export const sharpFrom = Math.min(0, 1 - Math.round(Math.log2(data.overview.downsample)));

export function notice(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

const closeUps = [];
const isSharpAt = ({ zoom }) => zoom === null || map.getZoom() <= zoom;
const isCloseUp = (centre) => closeUps.some((one) => one.bounds.contains(centre) && isSharpAt(one));

// Over tiles, which may be finer, a picture is shown only while it is sharp.
export function addCloseUps(isOverTiles) {
  for (const { x, y, side, zoom, url } of data.closeUps) {
    const bounds = box(x, y, side, side);
    const picture = L.imageOverlay(url, bounds).addTo(map);
    closeUps.push({ bounds, zoom });
    if (isOverTiles) map.on("zoomend", () => picture.setOpacity(Number(isSharpAt({ zoom }))));
  }
}

export function noticeWhereBlurred(isSharp, text) {
  const check = () => {
    const isEnlarged = data.overview.downsample > 1 && map.getZoom() > sharpFrom;
    const centre = map.getCenter();
    notice(isEnlarged && !isSharp(centre) && !isCloseUp(centre) ? text : "");
  };
  map.on("moveend", check);
  check();
}

export function addOverview() {
  L.imageOverlay(overviewUrl, slideBox, { pane: "overview" }).addTo(map);
}

export function addPatchPictures(text) {
  const patches = Object.keys(data.pictures);
  for (const patch of patches) L.imageOverlay(data.pictures[patch], patchBox(patch)).addTo(map);
  noticeWhereBlurred((centre) => patches.some((patch) => patchBox(patch).contains(centre)), text);
}

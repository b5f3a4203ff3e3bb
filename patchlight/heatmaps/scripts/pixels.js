// The tissue under the heatmap, and a notice wherever it is not as sharp as it looks like it should be.
import { byId } from "./dom.js";
import { data, map, overviewUrl, patchBox, slideBox } from "./slide.js";

// The zoom from which the overview alone is a blur.
export const sharpFrom = Math.min(0, 1 - Math.round(Math.log2(data.overview.downsample)));

export function notice(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

export function noticeWhereBlurred(isSharp, text) {
  const check = () => {
    const isEnlarged = data.overview.downsample > 1 && map.getZoom() > sharpFrom;
    notice(isEnlarged && !isSharp(map.getCenter()) ? text : "");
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

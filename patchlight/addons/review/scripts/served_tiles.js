// The slide's own pixels, from the server.
import { addPatchPictures, notice, sharpFrom } from "../../../heatmaps/scripts/pixels.js";
import { CLOSEST_ZOOM, data, map, slideBox } from "../../../heatmaps/scripts/slide.js";
import { ask, NO_ANSWER, PATIENCE_MS } from "./server.js";

export function addTiles() {
  if (data.whyNoPixels) {
    addPatchPictures(data.whyNoPixels);
    return;
  }
  const options = { minZoom: sharpFrom, maxNativeZoom: 0, maxZoom: CLOSEST_ZOOM, bounds: slideBox };
  const address = `tiles/${encodeURIComponent(data.slide)}/`;
  const tiles = L.tileLayer(`../${address}{z}/{x}/{y}.jpg`, options).addTo(map);
  // An image gives no reason for failing, so a view's first failed tile is fetched again as text.
  const explain = ({ coords: { z, x, y } }) =>
    ask(`${address}${z}/${x}/${y}.jpg`).catch((error) => {
      if (!(error instanceof SyntaxError)) notice(`This view is not sharp. ${error.message}`);
    });
  // A viewer that hangs lets no tile fail, so a long wait is reported too.
  let patience;
  let isLate = false;
  const sayLate = () => {
    isLate = true;
    notice(`This view is not sharp yet. ${NO_ANSWER}`);
  };
  const watch = () => {
    clearTimeout(patience);
    if (isLate) notice("");
    isLate = false;
    if (tiles.isLoading()) patience = setTimeout(sayLate, PATIENCE_MS);
  };
  tiles.on("loading tileload load", watch);
  watch();
  tiles.on("loading", () => {
    notice("");
    tiles.off("tileerror").once("tileerror", explain);
  });
  tiles.once("tileerror", explain);
}

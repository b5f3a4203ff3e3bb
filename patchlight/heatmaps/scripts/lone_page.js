// The page in heatmaps/, which has no more pixels than it holds itself.
import { element } from "./dom.js";
import { addCloseUps, addPatchPictures } from "./pixels.js";
import { showReadersWork } from "./readers_work.js";
import { data } from "./slide.js";
import { showModel, showTissue } from "./viewer.js";

// The report's links ask for the reviews, which lie beside it, so that this file holds none.
function addReviews() {
  window.showReviews = (slides) => showReadersWork(new Map(slides).get(data.slide));
  const onerror = () =>
    showReadersWork({ cautions: ["The reviews are not shown, as reviews.js is missing."] });
  document.head.append(element("script", { src: "../reviews.js", onerror }));
}

showTissue();
addCloseUps(false);
addPatchPictures(
  "Only the findings and the pictured patches are sharp in this file. For all tissue, ask for a shared copy.",
);
showModel();
if (location.search === "?reviews") addReviews();
document.body.dataset.ready = "true";

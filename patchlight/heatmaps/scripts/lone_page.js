// The stand-alone page in heatmaps/, which shows only the pictures that are embedded in it.
import { element } from "./dom.js";
import { addCloseUps, addPatchPictures } from "./pixels.js";
import { showReadersWork } from "./readers_work.js";
import { data } from "./slide.js";
import { showModel, showTissue } from "./viewer.js";

// The report's links ask for the reviews. They are in a file beside the report, and not in this page.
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

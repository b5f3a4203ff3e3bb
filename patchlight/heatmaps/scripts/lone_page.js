// The page in heatmaps/, which has no more pixels than it holds itself.
import { addPatchPictures } from "./pixels.js";
import { showModel, showTissue } from "./viewer.js";

showTissue();
addPatchPictures(
  "Only the pictured patches are sharp in this file. For all tissue, ask for a shared copy.",
);
showModel();
document.body.dataset.ready = "true";

// A slide's page with the means to review it, whether it is served or in a shared copy.
import { data } from "../../heatmaps/scripts/slide.js";
import { showModel, showTissue } from "../../heatmaps/scripts/viewer.js";
import { changes } from "./journal.js";
import { addJudging } from "./judging.js";
import { addSteps } from "./order.js";
import { addRegions } from "./regions.js";
import { addSaving } from "./saving.js";
import { hasSeenCall } from "./slide_review.js";
import { addVerdict } from "./verdict.js";

let isRevealed = false;

// When another reader takes over the browser, only a fresh page can hide the model again.
function revealWhenDue() {
  if (isRevealed === hasSeenCall()) return;
  if (isRevealed) {
    location.reload();
    return;
  }
  isRevealed = true;
  showModel();
  addJudging();
}

const { addTiles } = await (data.copied
  ? import("./copied_tiles.js")
  : import("./served_tiles.js"));
showTissue();
addTiles();
addSteps(data.slide);
addVerdict();
addRegions();
changes.addEventListener("change", revealWhenDue);
revealWhenDue();
await addSaving(data.slide);
document.body.dataset.ready = "true";

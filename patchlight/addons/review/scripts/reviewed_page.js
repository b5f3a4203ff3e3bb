// A slide's page with the means to review it, whether it is served or in a shared copy.
import { addCloseUps } from "../../../heatmaps/scripts/pixels.js";
import { showReadersWork } from "../../../heatmaps/scripts/readers_work.js";
import { data } from "../../../heatmaps/scripts/slide.js";
import { showModel, showTissue } from "../../../heatmaps/scripts/viewer.js";
import { addComments } from "./comments.js";
import { changes } from "./journal.js";
import { addJudging } from "./judging.js";
import { addSteps } from "./order.js";
import { owner, readerId } from "./reader.js";
import { addRegions } from "./regions.js";
import { addSaving } from "./saving.js";
import { ask } from "./server.js";
import { addUndo, hasSeenPrediction } from "./slide_review.js";
import { addVerdict } from "./verdict.js";

let isRevealed = false;

function revealWhenDue() {
  if (isRevealed || !hasSeenPrediction()) return;
  isRevealed = true;
  addCloseUps(true);
  showModel();
  addJudging();
}

async function showOthers() {
  showReadersWork(await ask(`reviews/${encodeURIComponent(data.slide)}`), readerId);
}

// Nothing can be entered until what the server has is known, since an entry must follow all that.
const asked = addSaving(data.slide, showOthers);
const { addTiles } = await (window.copiedCells
  ? import("./copied_tiles.js")
  : import("./served_tiles.js"));
showTissue(owner);
addTiles();
addSteps(data.slide);
await asked;
addVerdict();
addComments();
addRegions();
addUndo();
changes.addEventListener("change", revealWhenDue);
revealWhenDue();
for (const part of document.querySelectorAll("[inert]")) part.inert = false;
document.body.dataset.ready = "true";

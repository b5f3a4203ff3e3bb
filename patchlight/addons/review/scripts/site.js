// What the list and the slides' pages know of the folder or the shared copy that they belong to.
import { byId } from "../../../heatmaps/scripts/dom.js";

export const site = JSON.parse(byId("site").textContent);

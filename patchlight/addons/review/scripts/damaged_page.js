// The page of a slide whose scores cannot be read, from which the reader can go on.
import { byId } from "../../../heatmaps/scripts/dom.js";
import { addSteps } from "./order.js";

addSteps(byId("damaged").dataset.slide);

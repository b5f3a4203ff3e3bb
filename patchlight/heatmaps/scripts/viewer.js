// A slide's page in two steps, since a blind reader sees the tissue first and the model later.
import { addControls } from "./controls.js";
import { addFindings } from "./findings.js";
import { addNavigation } from "./navigation.js";
import { addOverview } from "./pixels.js";
import { addReadout } from "./readout.js";
import { data } from "./slide.js";

export function showTissue(owner = "") {
  addOverview();
  addNavigation(owner);
}

export function showModel() {
  for (const section of document.querySelectorAll(".model")) section.hidden = false;
  if (!data.classes.length) return;
  addControls();
  addFindings();
  addReadout();
}

// Previous and Next, through the list or table from which the reader came.
import { byId, onKey } from "../../../heatmaps/scripts/dom.js";
import { recallInTab, remember } from "../../../heatmaps/scripts/memory.js";
import { site } from "./site.js";

const addresses = new Map(site.pages);

// Once a walk has begun, its tab keeps the order, whatever is sorted in other tabs.
function walkThrough(slide) {
  // Pages on a disk may share their storage, and another folder's slides may have the same names.
  const folder = new URL(site.server || ".", location).href;
  const walk = recallInTab("walk");
  const listed = walk?.folder === folder ? walk.slides.filter((name) => addresses.has(name)) : [];
  const slides = listed.includes(slide) ? listed : [...addresses.keys()];
  remember("walk", { folder, slides }, "sessionStorage");
  return slides;
}

export function addSteps(slide) {
  const order = walkThrough(slide);
  const place = order.indexOf(slide);
  byId("place").textContent = `${place + 1} of ${order.length}`;
  const link = (id, key, other) => {
    if (other === undefined) return;
    byId(id).href = addresses.get(other);
    onKey(key, () => byId(id).click());
  };
  link("previous", "p", order[place - 1]);
  link("next", "n", order[place + 1]);
}

// Previous and Next, through the list or table from which the reader came.
import { byId, onKey } from "../../../heatmaps/scripts/dom.js";
import { recall } from "../../../heatmaps/scripts/memory.js";
import { site } from "./site.js";

export function addSteps(slide) {
  const addresses = new Map(site.pages);
  const listed = (recall("order", "sessionStorage") ?? recall("order") ?? []).filter((name) =>
    addresses.has(name),
  );
  const order = listed.includes(slide) ? listed : [...addresses.keys()];
  const place = order.indexOf(slide);
  byId("place").textContent = `${place + 1} of ${order.length}`;
  for (const [id, other] of Object.entries({
    previous: order[place - 1],
    next: order[place + 1],
  })) {
    if (other === undefined) continue;
    byId(id).href = addresses.get(other);
    onKey(id[0], () => byId(id).click());
  }
}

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
  const link = (id, key, other) => {
    if (other === undefined) return;
    byId(id).href = addresses.get(other);
    onKey(key, () => byId(id).click());
  };
  link("previous", "p", order[place - 1]);
  link("next", "n", order[place + 1]);
}

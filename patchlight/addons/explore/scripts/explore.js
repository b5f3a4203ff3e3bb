// The page of `explore`.
import { byId, element } from "../../../heatmaps/scripts/dom.js";
import { cohort, rowOf } from "./cohort.js";
import { openSlide } from "./slide_dialog.js";
import { drawMap } from "./slide_map.js";
import { drawSlide, NO_OVERLAY } from "./typed_slide.js";

drawMap();

for (const button of document.querySelectorAll("button[data-slide]")) {
  const row = rowOf.get(button.dataset.slide);
  const shown = Number(button.dataset.type) || NO_OVERLAY;
  button.onclick = () => openSlide(row, shown, button.dataset.box);
  const canvas = button.querySelector("canvas");
  if (canvas) drawSlide(canvas, cohort.slides[row], shown);
}

for (const name of rowOf.keys()) byId("slide-names").append(element("option", { value: name }));
byId("finder").onchange = ({ target }) => {
  const row = rowOf.get(target.value.trim());
  target.setCustomValidity(row === undefined && target.value ? "No slide has that name." : "");
  if (target.reportValidity() && target.value) openSlide(row);
};
// Enter must not reach the dialog's Close button, which has the focus by then.
byId("finder").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  byId("finder").onchange(event);
};

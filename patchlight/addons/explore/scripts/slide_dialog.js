// One slide, enlarged, with what the table says of it and its share of each type.
import { byId } from "../../../heatmaps/scripts/dom.js";
import { cohort, keyButton, press } from "./cohort.js";
import { ALL_TYPES, drawSlide, NO_OVERLAY } from "./typed_slide.js";

const MOST_FACTS = 12;

function facts(slide, row) {
  const cells = cohort.columns.slice(0, -1).filter((column) => column.of[row] !== null);
  const lines = cells.map((column) => `${column.name}: ${column.values[column.of[row]]}`);
  const size = slide.patches > 1 ? [`${slide.patches.toLocaleString("en")} patches`] : [];
  return [`patient: ${slide.patient}`, ...size, ...lines.slice(0, MOST_FACTS)].join("; ");
}

export function openSlide(row, first = ALL_TYPES, box = "") {
  const slide = cohort.slides[row];
  const buttons = new Map();
  const show = (shown) => {
    press(byId("shares"), buttons.get(shown));
    if (slide.picture) drawSlide(byId("canvas"), slide, shown);
  };
  const add = (shown, ...line) =>
    buttons.set(
      shown,
      keyButton(...line, () => show(shown)),
    );
  if (slide.types) {
    add(NO_OVERLAY, "none", "The slide alone", "");
    add(ALL_TYPES, "none", "All types", "");
  }
  const shares = [...slide.shares.entries()].filter(([, share]) => share);
  for (const [index, share] of shares.sort((a, b) => b[1] - a[1])) {
    add(index + 1, cohort.colours[index], `Type ${index + 1}`, `${(100 * share).toFixed(1)}%`);
  }
  byId("shares").replaceChildren(...buttons.values());
  byId("viewed").textContent = slide.slide;
  byId("facts").textContent = facts(slide, row);
  byId("placed").hidden = !slide.picture;
  byId("no-picture").hidden = Boolean(slide.picture);
  byId("box").hidden = !box;
  byId("box").style.cssText = box;
  show(first);
  byId("viewer").showModal();
}

// The list of cases: its search, filter and order, which last through Back and a reload.
import { byId } from "../../heatmaps/scripts/dom.js";
import { recall, remember } from "../../heatmaps/scripts/memory.js";
import { sortByColumn, sortRows } from "../../heatmaps/scripts/sortable.js";
import { changes, reader, standing } from "./journal.js";
import { rememberOrder } from "./order.js";
import { addSaving } from "./saving.js";
import { site } from "./site.js";

const KEY = `list:${site.id}`;
const table = document.querySelector(".sortable");
const rows = [...table.tBodies[0].rows];
const state = { search: "", filter: "all", order: "listed", column: null, ...recall(KEY) };
const reviewCell = (row) => row.querySelector(".review");
const FILTERS = {
  all: () => true,
  wrong: (row) => row.dataset.error >= 0,
  cautioned: (row) => "cautioned" in row.dataset,
  unreviewed: (row) => !reviewCell(row).textContent,
  reviewed: (row) => reviewCell(row).textContent,
};
const FIRST = {
  listed: (row) => -rows.indexOf(row),
  doubt: (row) => row.dataset.doubt,
  error: (row) => row.dataset.error,
  marks: (row) => (row.dataset.isMarked ? -1 : row.dataset.need),
};

function showReviews() {
  const bySlide = new Map(rows.map((row) => [row.dataset.slide, []]));
  for (const entry of standing) bySlide.get(entry.slide)?.push(entry);
  for (const row of rows) {
    const all = bySlide.get(row.dataset.slide);
    const ofReader = all.filter((entry) => entry.reader === reader.name);
    const said = ["verdict", "diagnosis"].flatMap((kind) =>
      ofReader.filter((entry) => entry.kind === kind),
    );
    reviewCell(row).textContent =
      said.map(({ text }) => text).join(": ") || (ofReader.length ? "begun" : "");
    row.dataset.isMarked = all.some(({ polygons }) => polygons?.length) ? "yes" : "";
  }
}

function arrange() {
  if (state.column) sortByColumn(table, ...state.column);
  else sortRows(table, (a, b) => FIRST[state.order](b) - FIRST[state.order](a));
  const words = state.search.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join("\n");
    row.hidden = !(FILTERS[state.filter](row) && words.every((word) => text.includes(word)));
  }
  const shown = [...table.tBodies[0].rows].filter((row) => !row.hidden);
  byId("count").textContent =
    shown.length < rows.length ? `${shown.length} of ${rows.length} are shown.` : "";
  if (byId("order")) byId("order").value = state.column ? "column" : state.order;
  rememberOrder(shown.map((row) => row.dataset.slide));
}

function change(update) {
  remember(KEY, Object.assign(state, update));
  arrange();
}

if (!(state.column?.[0] < table.rows[0].cells.length)) state.column = null;
for (const control of ["search", "filter", "order"].map(byId).filter(Boolean)) {
  const { id } = control;
  control.value = state[id];
  control.oninput = () => change({ [id]: control.value, ...(id === "order" && { column: null }) });
}
table.addEventListener("sorted", ({ detail }) => change({ column: detail }));
changes.addEventListener("change", () => [showReviews(), arrange()]);
showReviews();
arrange();
await addSaving();
document.body.dataset.ready = "true";

// The list of cases: its search, filter, order and scroll, which last through Back and a reload.
import { byId } from "../../../heatmaps/scripts/dom.js";
import { recall, recallInTab, remember, rememberInTab } from "../../../heatmaps/scripts/memory.js";
import { sortByColumn, sortRows } from "../../../heatmaps/scripts/sortable.js";
import { changes, currentEntries } from "./journal.js";
import { owner, readerId } from "./reader.js";
import { addSaving } from "./saving.js";
import { site } from "./site.js";

const KEY = `list:${owner}`;
const SCROLL = `scroll:${owner}`;
const table = document.querySelector(".sortable");
const rows = [...table.tBodies[0].rows];
const places = new Map(rows.map((row, place) => [row, place]));
const chosen = { ...recallInTab(KEY) };
const reviewCell = (row) => row.querySelector(".review");
const othersWork = (row) =>
  [...row.querySelectorAll("[data-reader]")].filter(({ dataset }) => dataset.reader !== readerId);
const hasOthers = rows.some((row) => othersWork(row).length);
// A slide is reviewed once it has a diagnosis or a verdict. Anything less is only begun.
const reviewedByReader = new Set();
const isReviewedByOthers = (row) => othersWork(row).some(({ dataset }) => "answered" in dataset);
const FILTERS = {
  all: () => true,
  unreviewed: (row) => !FILTERS.reviewed(row),
  reviewed: (row) => reviewedByReader.has(row) || isReviewedByOthers(row),
  left: (row) => !reviewedByReader.has(row),
  disputed: (row) => row.dataset.dispute > 0,
  wrong: (row) => row.dataset.error >= 0,
  cautioned: (row) => "cautioned" in row.dataset,
};
// For each order, a row's priority. The highest comes first.
const PRIORITY = {
  listed: () => 0,
  dispute: (row) => row.dataset.dispute ?? -1,
  doubt: (row) => row.dataset.doubt,
  error: (row) => row.dataset.error,
  marks: (row) => (row.dataset.isMarked ? -1 : row.dataset.need),
};

function answerIn(entries) {
  const ofKind = (kind) => entries.find((entry) => entry.kind === kind);
  const verdict = ofKind("verdict");
  const diagnosis = ofKind("diagnosis");
  const choice = ofKind("choice");
  const parts = [];
  if (verdict?.model_id === site.model_id) parts.push(verdict.text);
  if (diagnosis) parts.push(diagnosis.text);
  else if (choice) parts.push(`${choice.text} (before seeing the prediction)`);
  return parts.join(": ");
}

function showReviews() {
  const bySlide = new Map(rows.map((row) => [row.dataset.slide, []]));
  for (const entry of currentEntries) bySlide.get(entry.slide)?.push(entry);
  for (const row of rows) {
    const all = bySlide.get(row.dataset.slide);
    const own = all.filter((entry) => entry.reader === readerId);
    const answer = answerIn(own);
    if (answer) reviewedByReader.add(row);
    else reviewedByReader.delete(row);
    const text = answer || (own.length ? "begun" : "");
    if (reviewCell(row).textContent !== text) reviewCell(row).textContent = text;
    row.dataset.isMarked = all.some(({ polygons }) => polygons?.length) ? "yes" : "";
  }
}

// A remembered choice may no longer be offered. With other readers, disagreements come first.
function settings() {
  const offered = (id, usual) =>
    [...(byId(id)?.options ?? [])].some(({ value }) => value === chosen[id]) ? chosen[id] : usual;
  return {
    search: chosen.search ?? "",
    filter: offered("filter", "all"),
    order: offered("order", hasOthers ? "dispute" : "listed"),
    column: chosen.column?.[0] < table.rows[0].cells.length ? chosen.column : null,
  };
}

function arrange() {
  const { search, filter, order, column } = settings();
  if (column) sortByColumn(table, ...column);
  else
    sortRows(
      table,
      (a, b) => PRIORITY[order](b) - PRIORITY[order](a) || places.get(a) - places.get(b),
    );
  const words = search.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join("\n");
    row.hidden = !(FILTERS[filter](row) && words.every((word) => text.includes(word)));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  const reviewed = rows.filter(FILTERS.reviewed).length;
  byId("count").textContent =
    shown < rows.length
      ? `${shown} of ${rows.length} are shown.`
      : `${reviewed} of ${rows.length} are reviewed.`;
  if (byId("order")) byId("order").value = column ? "column" : order;
}

function change(update) {
  rememberInTab(KEY, Object.assign(chosen, update));
  arrange();
}

if (!hasOthers) document.querySelector("#filter [value=left]")?.remove();
for (const control of ["search", "filter", "order"].map(byId).filter(Boolean)) {
  const { id } = control;
  control.value = settings()[id];
  control.oninput = () => {
    const update = { [id]: control.value };
    if (id === "order") update.column = null;
    change(update);
  };
}
table.addEventListener("sorted", ({ detail }) => change({ column: detail }));
changes.addEventListener("change", () => {
  showReviews();
  arrange();
});
showReviews();
arrange();
await addSaving();
scrollTo(0, recall(SCROLL, "sessionStorage") ?? 0);
addEventListener("pagehide", () => remember(SCROLL, scrollY, "sessionStorage"));
document.body.dataset.ready = "true";

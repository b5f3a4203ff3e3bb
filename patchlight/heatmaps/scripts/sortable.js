// Tables that sort by a click on a heading, and whose order a slide's Next follows.
import { rememberInTab } from "./memory.js";

const byText = new Intl.Collator(undefined, { numeric: true }).compare;

function compareCells(a, b) {
  if ("number" in a.dataset) return a.dataset.number - b.dataset.number;
  const difference = a.textContent && b.textContent ? a.textContent - b.textContent : 0;
  return difference || byText(a.textContent, b.textContent);
}

// Rows that are in order are left alone, since moving one would lose a click that has begun on it.
export function sortRows(table, compare) {
  for (const heading of table.tHead.rows[0].cells) heading.removeAttribute("aria-sort");
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const sorted = [...rows].sort(compare);
  if (sorted.some((row, place) => row !== rows[place])) for (const row of sorted) body.append(row);
}

export function sortByColumn(table, column, sign) {
  sortRows(table, (a, b) => sign * compareCells(a.cells[column], b.cells[column]));
  table.tHead.rows[0].cells[column].setAttribute(
    "aria-sort",
    sign > 0 ? "ascending" : "descending",
  );
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.onclick = () => {
    const table = heading.closest("table");
    const column = heading.cellIndex;
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    sortByColumn(table, column, sign);
    table.dispatchEvent(new CustomEvent("sorted", { detail: [column, sign] }));
  };
}

function rememberOrder({ target }) {
  const links = target.closest("td a")?.closest("table").querySelectorAll("tr:not([hidden]) td a");
  if (!links) return;
  const slides = [...links].map((link) => link.textContent);
  rememberInTab("walk", { folder: new URL(".", location).href, slides });
}

for (const event of ["click", "auxclick", "contextmenu"]) addEventListener(event, rememberOrder);

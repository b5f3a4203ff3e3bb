"use strict";
const byText = new Intl.Collator(undefined, { numeric: true }).compare;

function compareCells(a, b) {
  return "number" in a.dataset ? a.dataset.number - b.dataset.number : byText(a.textContent, b.textContent);
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.onclick = () => {
    const body = heading.closest("table").tBodies[0], column = heading.cellIndex;
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = [...body.rows].sort((a, b) => sign * compareCells(a.cells[column], b.cells[column]));
    for (const row of rows) body.append(row);
  };
}

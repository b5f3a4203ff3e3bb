// Tables that sort by a click on a heading.
const byText = new Intl.Collator(undefined, { numeric: true }).compare;

function compareCells(a, b) {
  if ("number" in a.dataset) return a.dataset.number - b.dataset.number;
  return byText(a.textContent, b.textContent);
}

export function sortRows(table, compare) {
  for (const heading of table.tHead.rows[0].cells) heading.removeAttribute("aria-sort");
  const body = table.tBodies[0];
  for (const row of [...body.rows].sort(compare)) body.append(row);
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
    const detail = [heading.cellIndex, heading.getAttribute("aria-sort") === "ascending" ? -1 : 1];
    sortByColumn(table, ...detail);
    table.dispatchEvent(new CustomEvent("sorted", { detail }));
  };
}

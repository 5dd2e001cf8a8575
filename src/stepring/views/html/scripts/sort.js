// Sorts a table by a column: by the value of each cell's <data>, or else by its text.

const collator = new Intl.Collator("en", { numeric: true });

function sortAgain(table) {
  const heading = table.querySelector("th[aria-sort]");
  if (!heading) return;
  const way = heading.ariaSort === "ascending" ? 1 : -1;
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    const data = cell.querySelector("data");
    const key = data ? Number(data.value) : cell.textContent;
    return { row, key, absent: key === "-" || Number.isNaN(key) };
  });
  const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  keyed.sort((a, b) => a.absent - b.absent || way * compare(a.key, b.key) || 0);
  table.tBodies[0].append(...keyed.map(({ row }) => row));
}

function offerSorting(table) {
  for (const heading of table.tHead.lastElementChild.cells) {
    const button = Object.assign(element("button", ...heading.childNodes), { type: "button" });
    heading.append(button);
    button.onclick = () => {
      const first = heading.matches(".n") ? "descending" : "ascending";
      const other = first === "ascending" ? "descending" : "ascending";
      const way = heading.ariaSort === first ? other : first;
      table.querySelector("th[aria-sort]")?.removeAttribute("aria-sort");
      heading.ariaSort = way;
      sortAgain(table);
      table.parentElement.scrollTop = 0;
    };
  }
}

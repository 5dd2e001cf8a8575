"use strict";
// Makes each table sortable by its headings, and gives it a filter.

const collator = new Intl.Collator(undefined, { numeric: true });

function offerSorting(table) {
  const [body, headings] = [table.tBodies[0], [...table.tHead.rows[0].cells]];
  const rows = [...body.rows];
  headings.forEach((heading, column) => {
    const numeric = heading.classList.contains("n");
    const orders = numeric ? ["descending", "ascending"] : ["ascending", "descending"];
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    button.onclick = () => {
      const order = orders[orders.indexOf(heading.getAttribute("aria-sort")) + 1]; // a third press undoes it
      headings.forEach((each) => each.removeAttribute("aria-sort"));
      if (order) heading.setAttribute("aria-sort", order);
      const key = (row) => row.cells[column].dataset.v ?? row.cells[column].textContent;
      const keyed = rows.map((row) => [key(row), row]);
      const sign = order === "ascending" ? 1 : -1;
      const compare = numeric ? (a, b) => a - b : collator.compare;
      // What is unknown comes last either way.
      if (order) keyed.sort(([a], [b]) => (a && b ? sign * compare(a, b) : !a - !b));
      body.replaceChildren(...keyed.map(([, row]) => row));
    };
  });
}

function offerFilter(section) {
  const rows = [...section.querySelector("tbody").rows];
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" "));
  const [count, input] = ["output", "input"].map((name) => document.createElement(name));
  Object.assign(input, { type: "search", placeholder: `Filter ${section.id}` });
  input.setAttribute("aria-label", input.placeholder);
  input.oninput = () => {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    rows.forEach((row, at) => {
      row.hidden = !words.every((word) => texts[at].toLowerCase().includes(word));
    });
    const shown = rows.filter((row) => !row.hidden).length;
    count.value = words.length ? `${shown} of ${rows.length}` : "";
  };
  section.querySelector(".bar").append(count, input);
}

for (const table of document.querySelectorAll("table")) {
  offerSorting(table);
  offerFilter(table.closest("section"));
}

// Draws the charts, marks findings on them, and switches the theme.

const drawn = new Map();
let chosen = null;

function mark(card) {
  const finding = card && JSON.parse(card.dataset.mark);
  for (const { plot, chart } of drawn.values()) {
    plot.svg.querySelectorAll(".mark").forEach((node) => node.remove());
    for (const [x, y, width, height] of finding ? chart.mark(finding) : []) {
      const wider = Math.max(8 - width, 0);
      plot.add("rect", "mark", { x: x - wider / 2, y, width: width + wider, height, rx: 2 });
    }
  }
}

function draw(figure) {
  const plot = new Plot(figure);
  const before = drawn.get(figure)?.plot;
  if (before?.outerWidth === plot.outerWidth) return;
  const chart = CHARTS[figure.dataset.chart](plot, JSON.parse(figure.firstElementChild.text));
  before?.svg.remove();
  figure.append(plot.svg);
  drawn.set(figure, { plot, chart });
  figure.onpointermove = figure.onpointerdown = (event) => {
    const x = event.clientX - figure.getBoundingClientRect().left;
    const y = event.clientY - figure.getBoundingClientRect().top;
    showTooltip(x >= plot.left - 6 ? chart.describe(Math.max(x, plot.left), y) : null, event);
  };
  // A finger leaves as it lifts, so its tooltip stays until the next touch.
  figure.onpointerleave = (event) => event.pointerType === "touch" || showTooltip(null);
}

function drawAll() {
  document.querySelectorAll("figure[data-chart]").forEach(draw);
  mark(chosen);
}

function choose(card) {
  chosen = card === chosen ? null : card;
  for (const each of document.querySelectorAll(".finding")) {
    each.querySelector("button").setAttribute("aria-pressed", each === chosen);
  }
  mark(chosen);
  const charts = document.querySelector(".charts");
  const below = charts.offsetLeft === document.getElementById("findings").offsetLeft;
  if (chosen && below) charts.scrollIntoView();
}

function offerThemes() {
  const [root, button] = [document.documentElement, document.getElementById("theme")];
  const system = matchMedia("(prefers-color-scheme: dark)");
  const other = () =>
    (root.dataset.theme ?? (system.matches ? "dark" : "light")) === "dark" ? "light" : "dark";
  const label = () => (button.textContent = `${other()} theme`);
  button.onclick = () => {
    root.dataset.theme = other();
    label();
  };
  system.onchange = label;
  button.hidden = false;
  label();
}

for (const card of document.querySelectorAll(".finding")) {
  card.onpointerenter = () => mark(card);
  card.onpointerleave = () => mark(chosen);
  card.onclick = (event) => event.target.closest("details, .stack") || choose(card);
}
offerThemes();
drawAll();
addEventListener("resize", drawAll);
addEventListener("pointerdown", () => showTooltip(null), { capture: true });
addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open])");
  closed.forEach((each) => (each.open = true));
  onafterprint = () => closed.forEach((each) => (each.open = false));
});

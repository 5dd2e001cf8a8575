// Starts the page: its charts, the zoom's controls, the findings, the tables and the theme.

function offerZoom() {
  const form = byId("zoom");
  const field = (name) => form.elements[name];
  const status = byId("range");
  const moments = [
    ["from-attempt", "from"],
    ["to-attempt", "to"],
  ];
  form.onsubmit = (event) => {
    event.preventDefault();
    const [from, to] = moments
      .map(([attempt, step], side) => {
        const outermost = side ? RUN.last.at(-1) : RUN.first[0];
        const typed = (name, otherwise) => Number(field(name)?.value || otherwise);
        return [typed(attempt, outermost[0]), typed(step, side ? Number.MAX_VALUE : -1)];
      })
      .sort(order);
    const inside = count(COLUMNS, (i) => meets(i, from, to));
    if (!inside.includes(true)) {
      status.textContent = `None of those steps is on the page, which has ${columnsName(0, COLUMNS)}.`;
      return;
    }
    zoom(ofColumns(inside.indexOf(true), inside.lastIndexOf(true) + 1));
    const { low, high } = view.range;
    if (order(RUN.first[low], from) < 0 || order(to, RUN.last[high - 1]) < 0) {
      status.prepend("Widened to whole columns. ");
    }
  };
  field("earlier").onclick = () => rescale(1, -0.5);
  field("later").onclick = () => rescale(1, 0.5);
  field("out").onclick = () => rescale(2);
  field("in").onclick = () => rescale(0.5);
  field("whole").onclick = () => zoom(WHOLE);
  form.hidden = byId("keys").hidden = false;

  watchers.push(() => {
    const { low, high, time } = view.range;
    if (!COLUMNS) {
      status.textContent = `From ${clock(time[0])} to ${clock(time[1])}.`;
      return;
    }
    [RUN.first[low], RUN.last[high - 1]].forEach((moment, side) => {
      moments[side].forEach((name, i) => field(name) && (field(name).value = moment[i]));
    });
    const widest = Math.max(...count(high - low, (i) => stepsIn(low + i)));
    const coarse = ` Coarse where the axis is dashed: up to ${number(widest)} steps to a column.`;
    const mean = duration(meanOf(unpack(RUN.mean), low, high));
    const steps =
      stepsIn(low, high) === 1 ? mean : `${number(stepsIn(low, high))} in all, ${mean} on average`;
    status.textContent = `${capital(columnsName(low, high))}: ${steps}.${widest > 1 ? coarse : ""}`;
    if (view.finding?.lasts) status.append(" No later step ended before the hang.");
  });
}

function offerFindings(figures) {
  const cards = [...document.querySelectorAll(".finding")];
  const findings = cards.map((card) => JSON.parse(card.dataset.mark));
  const mark = (finding) => figures.forEach((each) => each.mark(finding));
  const visit = (finding) => {
    goTo(finding);
    (finding.lasts ? byId("timeline") : (byId("steps") ?? byId("timeline")))?.scrollIntoView();
  };
  const leave = () =>
    update({ range: WHOLE, frame: WHOLE, finding: null, picked: [], measure: null });
  cards.forEach((card, i) => {
    card.onpointerenter = () => mark(findings[i]);
    card.onpointerleave = () => mark(view.finding);
    card.onclick = (event) => {
      if (event.target.closest("details, .stack") || String(getSelection())) return;
      if (view.finding === findings[i]) leave();
      else visit(findings[i]);
    };
    watchers.push(() => (card.querySelector("button").ariaPressed = view.finding === findings[i]));
  });
  for (const link of document.querySelectorAll("a[href^='#finding-']")) {
    link.onclick = (event) => {
      event.preventDefault();
      const card = byId(link.hash.slice(1));
      card.querySelector("button").focus();
      visit(findings[cards.indexOf(card)]);
    };
  }
}

function offerThemes() {
  const [root, button] = [document.documentElement, byId("theme")];
  const system = matchMedia("(prefers-color-scheme: dark)");
  const other = () =>
    (root.dataset.theme ?? (system.matches ? "dark" : "light")) === "dark" ? "light" : "dark";
  const label = () => (button.textContent = `${capital(other())} theme`);
  button.onclick = () => {
    root.dataset.theme = other();
    label();
  };
  system.onchange = label;
  button.hidden = false;
  label();
}

const figures = [...document.querySelectorAll("figure[data-chart]")].map(
  (node) => new Figure(node),
);
if (byId("zoom")) offerZoom();
if (COLUMNS) {
  offerComparison();
  extendRanks(document.querySelector("#ranks table"));
}
document.querySelectorAll("#ranks table, #spans table, #devices table").forEach(offerSorting);
watchers.push(() => figures.forEach((each) => each.draw()));
offerFindings(figures);
offerThemes();
update({});

addEventListener("resize", () => {
  for (const each of figures) if (each.plot.outerWidth !== each.node.clientWidth) each.draw();
});
addEventListener("pointerdown", () => showTooltip(null), { capture: true });
addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open])");
  closed.forEach((each) => (each.open = true));
  onafterprint = () => closed.forEach((each) => (each.open = false));
});

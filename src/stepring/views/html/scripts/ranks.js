// Each rank's phases and collectives in the range: compared, and as columns of the ranks' table.

const MOST_PICKED = 6;
// Two ranks have no median one, so each is compared with the other.
const PAIR = RUN.ranks === 2;
const LATE = RUN.measures.length - 1;
const MEDIAN = inRows(unpack(RUN.median), COLUMNS);

// By blocks, each of whole columns: in what share of the steps a rank was, and its mean over all.
const [LISTED, FOLLOWED] = [RUN.listed, RUN.followed].map(({ ranks, edges, present, mean }) => ({
  places: new Map(ranks.map((rank, place) => [rank, place])),
  edges,
  present: inRows(unpack(present), edges.length - 1),
  mean: inRows(unpack(mean), edges.length - 1),
}));
const isKept = (rank) => LISTED.places.has(rank);
const seriesOf = (ranks) => (ranks.every((rank) => FOLLOWED.places.has(rank)) ? FOLLOWED : LISTED);

// The means of a step in the blocks that hold those columns. They may hold more.
function rankFigures({ places, edges, present, mean }, { low, high }) {
  const [from, to] = [edges.findLastIndex((e) => e <= low), edges.findIndex((e) => e >= high)];
  const total = (values) =>
    sum(count(to - from, (i) => values[from + i] * stepsIn(edges[from + i], edges[from + i + 1])));
  return {
    low: edges[from],
    high: edges[to],
    exact: edges[from] === low && edges[to] === high,
    median: (measure) => meanOf(MEDIAN[measure], edges[from], edges[to]),
    // Not a number if the rank had none of the steps.
    of(rank, measure) {
      const place = places.get(rank);
      if (place === undefined) return NaN;
      return total(mean[measure * places.size + place]) / total(present[place]);
    },
  };
}

const shown = (seconds, exact) => (isNaN(seconds) ? "-" : (exact ? "" : "≈ ") + duration(seconds));
const widened = ({ exact, low, high }) =>
  exact
    ? ""
    : `≈ These are of ${columnsName(low, high)}: the page has no finer detail of them here.`;

function mostLate() {
  const figures = rankFigures(LISTED, view.range);
  const late = [...LISTED.places.keys()].map((rank) => [figures.of(rank, LATE) || 0, rank]);
  return late.reduce((a, b) => (b[0] > a[0] ? b : a))[1];
}

function compared() {
  const ranks = view.picked.length ? view.picked : [mostLate()];
  return PAIR ? [...new Set([...ranks, ...LISTED.places.keys()])] : ranks;
}

const usualFor = (figures, ranks, m) => (PAIR ? figures.of(ranks.at(-1), m) : figures.median(m));

// The one that was chosen, or else that in which a rank is furthest over the usual.
function chartedMeasure(ranks) {
  const figures = rankFigures(seriesOf(ranks), view.range);
  const over = count(LATE, (m) =>
    Math.max(...ranks.map((r) => figures.of(r, m) - usualFor(figures, ranks, m) || 0)),
  );
  const longest = count(LATE, figures.median);
  const by = Math.max(...over) > sum(longest) / 1000 ? over : longest;
  return view.measure ?? by.indexOf(Math.max(...by));
}

function togglePick(rank) {
  const others = view.picked.filter((each) => each !== rank);
  pick(others.length < view.picked.length ? others : [...others, rank].slice(-MOST_PICKED));
}

function pick(ranks) {
  const absent = ranks.find((rank) => !isKept(rank));
  let problem = ranks.length > MOST_PICKED ? `Pick at most ${MOST_PICKED} ranks.` : "";
  if (absent !== undefined) problem = `The page has no steps of rank ${absent}.`;
  if (!problem) update({ picked: ranks, measure: null });
  byId("pick-problem").textContent = problem;
}

function showComparison() {
  const ranks = compared();
  const figures = rankFigures(seriesOf(ranks), view.range);
  const many = RUN.ranks > 1;
  const measures = count(LATE + many, (m) => m);
  const all = measures.flatMap((m) => [
    figures.median(m),
    ...ranks.map((r) => figures.of(r, m) || 0),
  ]);
  const longest = Math.max(...all) || 1;
  const cell = (seconds, look, usual = seconds) => {
    const bar = element(`span.bar.${look}`);
    bar.style.width = `${((seconds || 0) / longest) * 100}%`;
    const change = seconds - usual;
    const notable = Math.abs(change) > Math.max(longest / 100, usual / 50);
    const words = notable ? ` ${change > 0 ? "+" : "−"}${duration(Math.abs(change))}` : "";
    return element("td", shown(seconds, figures.exact), element("b", words), bar);
  };
  const heading = (look, name) => element("th", element(`i.${look}`), name);
  const head = element(
    "tr",
    element("th", "In a step"),
    RUN.ranks > 2 ? heading("median", "Median rank") : "",
    ...ranks.map((rank, i) => heading(`pick${i}`, `Rank ${rank}`)),
  );
  const rows = measures.map((m) => {
    const { kind, name } = RUN.measures[m];
    const usual = usualFor(figures, ranks, m);
    return element(
      `tr.${kind}`,
      Object.assign(element("th", name), { scope: "row" }),
      RUN.ranks > 2 ? cell(usual, "median") : "",
      ...ranks.map((rank, i) =>
        cell(figures.of(rank, m), `pick${i}`, m === LATE ? undefined : usual),
      ),
    );
  });
  byId("comparison").replaceChildren(element("thead", head), element("tbody", ...rows));
  const unpicked = RUN.ranks > 2 && !view.picked.length;
  const whose = unpicked ? "No rank is picked, so this is the one that was most late. " : "";
  const where = widened(figures) || `Means over ${columnsName(figures.low, figures.high)}.`;
  byId("compared").textContent = whose + where;
  byId("measure").value = chartedMeasure(ranks);
  byId("picked").value = view.picked.join(", ");
  byId("pick-problem").textContent = "";
}

function offerComparison() {
  byId("measure").append(...RUN.measures.map(({ name }, i) => new Option(name, i)));
  byId("measure").onchange = (event) => update({ measure: Number(event.target.value) });
  byId("pick").onsubmit = (event) => {
    event.preventDefault();
    const words = byId("picked")
      .value.replace(/\s*-\s*/g, "-")
      .split(/[\s,]+/)
      .filter(Boolean);
    const parts = words.map((word) => /^(\d+)(?:-(\d+))?$/.exec(word));
    if (parts.some((part) => !part || Number(part[2]) < Number(part[1]))) {
      byId("pick-problem").textContent = "Give ranks as numbers and ranges, such as 0, 4-6.";
      return;
    }
    const spread = ([, low, high = low]) =>
      count(Math.min(high - low + 1, MOST_PICKED + 1), (i) => Number(low) + i);
    pick([...new Set(parts.flatMap(spread))]);
  };
  byId("compare").hidden = false;
  watchers.push(showComparison);
}

CHARTS.ranks = (plot) => {
  plot.size(10, 96);
  const axis = stepAxis(plot);
  const ranks = compared();
  const measure = chartedMeasure(ranks);
  const line = (name, look, series, value) => {
    const pieces = axis.bins.map((bin) => {
      const figures = rankFigures(series, { low: bin.from, high: bin.to });
      return { ...bin, figures, value: value(figures) };
    });
    return { name, look, pieces };
  };
  const series = seriesOf(ranks);
  const lines = ranks.map((r, i) => line(`rank ${r}`, `pick${i}`, series, (f) => f.of(r, measure)));
  if (RUN.ranks > 2) lines.unshift(line("median rank", "median", series, (f) => f.median(measure)));
  const values = lines.flatMap(({ pieces }) => pieces.map(({ value }) => value || 0));
  const y = timeScale(plot, Math.max(...values) * 1.05 || 1);
  for (const { look, pieces } of lines) plot.path(`line ${look}`, lineThrough(pieces, y));
  axis.draw(series.edges);
  return {
    axis,
    describe(x) {
      const i = axis.at(x);
      const { low, high } = lines[0].pieces[i].figures;
      const rows = lines.map(({ name, look, pieces }) => [
        name,
        shown(pieces[i].value, true),
        look,
      ]);
      return [`${RUN.measures[measure].name}, ${columnsName(low, high)}`, ...rows];
    },
  };
};

// Gives the ranks' table a box to pick each, and columns that follow the range.
function extendRanks(table) {
  const WORDS = 4; // the columns of text, which come first
  const measures = [...(RUN.ranks > 1 ? [LATE] : []), ...count(LATE, (m) => m)];
  const head = table.tHead.rows[0];
  const group = (words, colSpan) => Object.assign(element(words ? "th" : "td", words), { colSpan });
  const inRange = group(" ", measures.length);
  head.before(
    element("tr.groups", group("", WORDS), inRange, group("Whole run", head.cells.length - WORDS)),
  );
  head.cells[WORDS].before(...measures.map((m) => element("th.n", RUN.measures[m].name)));
  const rows = [...table.tBodies[0].rows].map((row) => {
    const rank = Number(row.cells[0].textContent);
    const values = measures.map(() => element("data"));
    row.cells[WORDS].before(...values.map((each) => element("td.n", each)));
    const tick = Object.assign(element("input"), { type: "checkbox", disabled: !isKept(rank) });
    Object.assign(tick, { ariaLabel: `Compare rank ${rank}`, onchange: () => togglePick(rank) });
    if (RUN.ranks > 1) row.cells[0].prepend(tick);
    return { rank, values, tick };
  });
  let range = null;
  watchers.push(() => {
    for (const { rank, tick } of rows) tick.checked = view.picked.includes(rank);
    if (range === view.range) return;
    const figures = rankFigures(LISTED, (range = view.range));
    const where = columnsName(figures.low, figures.high);
    inRange.textContent = `${figures.exact ? "" : "≈ "}Mean of a step, in ${where}`;
    for (const { rank, values } of rows) {
      measures.forEach((m, i) => {
        const value = figures.of(rank, m);
        Object.assign(values[i], { value, textContent: shown(value, true) });
      });
    }
    sortAgain(table);
  });
}

// The charts along the steps of all attempts, in the order in which they ran.

// Joins the columns in view into `bins` that are wide enough to see.
function stepAxis(plot) {
  const { low, high } = view.frame;
  const scale = plot.width / stepsIn(low, high);
  const place = (steps) => plot.left + clamp((steps - RUN.edges[low]) * scale, 0, plot.width);
  const x = (column) => place(RUN.edges[column]);
  const bins = [];
  for (let i = low; i < high; i++) {
    const last = bins.at(-1);
    if (last && last.right - last.left < 1.5) Object.assign(last, { to: i + 1, right: x(i + 1) });
    else bins.push({ from: i, to: i + 1, left: x(i), right: x(i + 1) });
  }
  const stops = bins.map(({ left, right }) => (left + right) / 2);
  const at = (position) =>
    Math.max(
      bins.findLastIndex(({ left }) => left <= position),
      0,
    );
  const spans = (finding) =>
    covered(finding)
      .map(([a, b]) => [x(a), x(b) - x(a)])
      .filter(([, width]) => width > 0);
  return {
    bins,
    stops,
    place,
    at,
    spans,
    means: (values) => bins.map(({ from, to }) => meanOf(values, from, to)),
    // For each bin, the column with the greatest of `values`.
    peaks: (values) =>
      bins.map(({ from, to }) => values.indexOf(Math.max(...values.slice(from, to)), from)),
    title: (i) => capital(columnsName(bins[i].from, bins[i].to)),
    between: (a, b) => ofColumns(bins[at(a)].from, bins[at(b)].to),
    mark: (finding) => spans(finding).map(([left, width]) => [left, plot.top, width, plot.height]),
    // `edges` are the columns at which the data changes, if that is not at each.
    draw(edges = count(COLUMNS + 1, (i) => i)) {
      const gap = Math.max(roundUp(stepsIn(low, high) / (plot.width / 70)), 1);
      const [labels, restarts] = [[], []];
      for (let i = low; i < high; i++) {
        const [[attempt, first], [latest, last]] = [RUN.first[i], RUN.last[i]];
        if (latest !== (i > low ? RUN.last[i - 1][0] : attempt)) restarts.push(x(i));
        for (const step of attempt === latest ? multiples(first, last, gap) : []) {
          const share = (step - first + 0.5) / (last - first + 1);
          labels.push([x(i) + share * (x(i + 1) - x(i)), number(step)]);
        }
      }
      let [coarse, reached] = ["", null];
      edges.slice(1).forEach((to, i) => {
        const from = edges[i];
        if (to <= low || high <= from || stepsIn(from, to) === 1) return;
        coarse += `${from === reached ? "" : `M${x(from)} ${plot.bottom + 3}`}H${x(to)}`;
        reached = to;
      });
      plot.veil(x(view.range.low), x(view.range.high));
      const reach = restarts.length > plot.width / 40 ? 4 : plot.height; // or they hide the data
      plot.path("restarted", restarts.map((left) => `M${left} ${plot.bottom}v${-reach}`).join(""));
      plot.path("coarse", coarse);
      plot.xAxis(labels);
      plot.text("", 0, plot.bottom + 17, "step", "start");
    },
  };
}

CHARTS.steps = (plot, data) => {
  plot.size(24, 150);
  const axis = stepAxis(plot);
  const mean = axis.means(unpack(RUN.mean));
  const layers = data.layers.map((layer) => ({ ...layer, mean: axis.means(unpack(layer.mean)) }));
  const everyWorst = unpack(data.worst);
  const peaks = axis.peaks(everyWorst);
  const worst = peaks.map((i) => everyWorst[i]);
  const highest = Math.max(...worst);

  // A few long steps must not flatten all the others, unless the reader has come to see them.
  const close = view.frame !== WHOLE && mean.length <= 40;
  const even = count(200, (i) => mean[axis.at(plot.left + (i * plot.width) / 200)]);
  const top = Math.min(highest * 1.05, close ? Infinity : quantile(even, 0.95) * 1.6) || 1;
  const y = timeScale(plot, top);
  const stairs = (values) => values.map((v, i) => `V${y(v)}H${axis.bins[i].right}`).join("");
  const fill = (look, values) =>
    plot.path(`area ${look}`, `M${plot.left} ${plot.bottom}${stairs(values)}V${plot.bottom}z`);
  if (axis.bins.some(({ from, to }) => stepsIn(from, to) > 1)) fill("worst", worst);
  for (let below = layers.length; below > 0; below--) {
    const heights = mean.map((_, i) => sum(layers.slice(0, below).map((layer) => layer.mean[i])));
    fill(layers[below - 1].look, heights);
  }
  const triangle = (v, i) => (v > top ? `M${axis.stops[i]} ${plot.top - 8}l4 7h-8z` : "");
  plot.path("beyond", worst.map(triangle).join(""));
  axis.draw();
  const at = worst.indexOf(highest);
  const words = `worst: ${duration(highest)}, step ${stepName(data.worstAt[peaks[at]])}`;
  const half = words.length * 3.3;
  plot.text("strong", clamp(axis.stops[at], half, plot.right - half), 11, words);
  return {
    axis,
    describe(x) {
      const i = axis.at(x);
      const shown = layers.filter((layer) => layer.mean[i] > mean[i] / 1000).reverse();
      const rows = shown.map((layer) => [layer.name, duration(layer.mean[i]), layer.look]);
      const { from, to } = axis.bins[i];
      if (stepsIn(from, to) === 1) return [axis.title(i), ["in all", duration(mean[i])], ...rows];
      const worstRow = [`worst, step ${number(data.worstAt[peaks[i]][1])}`, duration(worst[i])];
      return [axis.title(i), worstRow, ["mean", duration(mean[i])], ...rows];
    },
  };
};

const MOST_SPIKES = 8;
const LEAST_SPIKE_S = 0.1;

CHARTS.lateness = (plot, data) => {
  const height = clamp(Math.floor(200 / data.rows.length), 3, 24);
  plot.size(4, height * data.rows.length);
  const axis = stepAxis(plot);
  data.cells ??= [data.present, data.late, data.worst, data.who].map((text, i) =>
    inRows(i < 3 ? unpack(text) : decode(text, Uint32Array), COLUMNS),
  );
  const rows = data.rows.map((ranks, index) => {
    const [present, late, worst, who] = data.cells.map((each) => each[index]);
    const [shares, means] = [axis.means(present), axis.means(late)];
    const cells = axis.peaks(worst).map((peak, i) => {
      const mean = means[i] / shares[i];
      const shade = shares[i]
        ? data.shades.filter((from) => mean >= from && mean > 0).length
        : null;
      return { i, mean, shade, worst: worst[peak], rank: who?.[peak] ?? ranks[0], index };
    });
    return { ranks, y: plot.top + index * height, cells };
  });

  const gap = Number(height > 8);
  const paths = ["", ...data.shades.map(() => "")];
  for (const { y, cells } of rows) {
    let left = plot.left;
    for (const { i, shade } of cells) {
      if (cells[i + 1]?.shade === shade) continue;
      if (shade !== null) paths[shade] += box(left, y, axis.bins[i].right - left, height - gap);
      left = axis.bins[i].right;
    }
  }
  paths.forEach((d, shade) => plot.path(`area late${shade}`, d));

  // A single very late step is lost in a mean, or too small to see, so the worst get a ring.
  const least = Math.max(data.shades.at(-1), LEAST_SPIKE_S);
  const alone = ({ i, index, worst }) =>
    [-1, 1].every((side) => !(rows[index].cells[i + side]?.mean > worst / 2));
  const spikes = rows.flatMap(({ cells }) => cells.filter((c) => c.worst > least && alone(c)));
  for (const { i, index } of spikes.sort((a, b) => b.worst - a.worst).slice(0, MOST_SPIKES)) {
    plot.add("circle", "spike", { cx: axis.stops[i], cy: rows[index].y + height / 2, r: 5 });
  }
  axis.draw();

  // What the shades cannot say: which rank of a row it was, and which one hung.
  const rowOf = (rank) => rows.find(({ ranks: [low, high] }) => low <= rank && rank <= high);
  const written = [];
  for (const finding of data.named) {
    const [row, [stretch]] = [rowOf(finding.rank), axis.spans(finding)];
    if (!row || !stretch) continue;
    const half = finding.label.length * 3.5;
    const x = clamp(stretch[0] + stretch[1] / 2, plot.left + half, plot.right - half);
    const beside = row.y < plot.top + 18 ? row.y + height + 15 : row.y - 7;
    const y = height > 11 ? row.y + height / 2 + 4 : beside;
    if (written.some(([a, b]) => Math.abs(a - x) < 2 * half && Math.abs(b - y) < 12)) continue;
    written.push([x, y]);
    plot.text("strong", x, y, finding.label);
  }

  const every = 2 ** Math.max(Math.ceil(Math.log2((height < 12 ? 18 : 12) / height)), 0);
  rows.forEach(({ y, ranks }, index) => {
    const words = `${index ? "" : "rank "}${ranks[0]}`;
    if (index % every === 0) plot.text("", plot.left - 9, y + height / 2 + 4, words, "end");
  });
  view.picked.forEach((rank, i) => {
    const row = rowOf(rank);
    if (row) plot.path(`pointer pick${i}`, `M${plot.left} ${row.y + height / 2}l-7 -4v8z`);
  });
  const rowAt = (y) => rows[clamp(Math.floor((y - plot.top) / height), 0, rows.length - 1)];
  return {
    axis,
    lanes: rows.map(({ y }) => y + height / 2),
    rankAt: (x, y) => rowAt(y).cells[axis.at(x)].rank,
    mark(finding) {
      const named = [...new Set(finding.ranks.map(rowOf))].filter(Boolean);
      const bands = named.map(({ y }) => [y - 2, height + 4]);
      if (!bands.length) bands.push([plot.top, plot.height]);
      return axis.spans(finding).flatMap(([x, w]) => bands.map(([y, h]) => [x, y, w, h]));
    },
    describe(x, y) {
      const { ranks, cells } = rowAt(y);
      const cell = cells[axis.at(x)];
      const who = ranks[0] === ranks[1] ? `rank ${ranks[0]}` : `ranks ${ranks.join(" to ")}`;
      const title = `${axis.title(cell.i)}, ${who}`;
      if (cell.shade === null) return [title, ["no record", ""]];
      const look = `late${cell.shade}`;
      if (!cell.worst) return [title, ["on time", "", look]];
      const { from, to } = axis.bins[cell.i];
      if (stepsIn(from, to) === 1)
        return [title, [`rank ${cell.rank}`, duration(cell.worst), look]];
      const worst = [`at worst, rank ${cell.rank}`, duration(cell.worst)];
      return [title, ["late on average", duration(cell.mean), look], worst];
    },
  };
};

// A line through pieces of `left`, `right` and `value`. It is level along a wide one, and broken
// at one with no value.
function lineThrough(pieces, y) {
  const part = ({ left, right, value }, i) => {
    if (!Number.isFinite(value)) return "";
    const inset = Math.min((right - left) / 2, 3);
    const pen = Number.isFinite(pieces[i - 1]?.value) && !pieces[i].apart ? "L" : "M";
    return `${pen}${left + inset} ${y(value)}H${right - inset}`;
  };
  return pieces.map(part).join("");
}

// How many steps come before a moment, which need not be among the columns.
function placeOf(moment) {
  const i = RUN.last.findIndex((last) => order(moment, last) <= 0);
  if (i < 0 || order(moment, RUN.first[i]) <= 0) return RUN.edges.at(i);
  const [[attempt, first], [latest, last]] = [RUN.first[i], RUN.last[i]];
  const share = attempt === latest ? (moment[1] - first) / (last - first + 1) : 0.5;
  return RUN.edges[i] + share * stepsIn(i);
}

// A rate or a logged value, by stretches of steps that are its own.
CHARTS.reading = (plot, data) => {
  plot.size(12, 76);
  const axis = stepAxis(plot);
  data.placed ??= data.stretches.map(([attempt, first, last, value, min, max, nonfinite], i) => ({
    places: [placeOf([attempt, first]), placeOf([attempt, last + 1])],
    title: capital(stepsName([attempt, first], [attempt, last])),
    apart: data.stretches[i - 1]?.[0] !== attempt,
    ...{ value, min, max, nonfinite, single: first === last },
  }));
  const pieces = data.placed
    .map((each) => ({
      ...each,
      left: axis.place(each.places[0]),
      right: axis.place(each.places[1]),
    }))
    .filter(({ left, right }) => right > left);
  const finite = pieces.filter(({ value }) => value !== null);
  const boxes = (some, top, bottom) =>
    some
      .map((p) => box(p.left, top(p), Math.max(p.right - p.left, 1), bottom(p) - top(p)))
      .join("");
  const broken = pieces.filter(({ nonfinite }) => nonfinite);
  plot.path(
    "area worst",
    boxes(
      broken,
      () => plot.top,
      () => plot.bottom,
    ),
  );
  if (finite.length) {
    const y = valueScale(
      plot,
      finite.flatMap(({ min, max }) => [min, max]),
    );
    plot.path(
      "area spread",
      boxes(
        finite,
        (p) => y(p.max),
        (p) => y(p.min),
      ),
    );
    plot.path("line own0", lineThrough(pieces, y));
  }
  axis.draw();
  if (broken.length) {
    plot.text(
      "strong",
      Math.min(broken[0].left + 6, plot.right - 96),
      24,
      "NaN or infinite",
      "start",
    );
  }
  return {
    axis,
    describe(x) {
      const piece = pieces.find(({ left, right }) => left <= x && x <= right);
      if (!piece) return [axis.title(axis.at(x)), ["no record", ""]];
      const { title, single, value, min, max, nonfinite } = piece;
      const rows =
        value === null ? [] : [[single ? data.name : `mean ${data.name}`, figure(value)]];
      if (min !== max) rows.push(["from", `${figure(min)} to ${figure(max)}`]);
      if (nonfinite) rows.push(["NaN or infinite", counted(nonfinite, "value")]);
      return [title, ...rows];
    },
  };
};

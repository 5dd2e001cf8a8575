// The charts along the steps of all attempts, in the order in which they ran.

// Joins the file's columns further where they would be too thin to see.
function stepAxis(plot, { steps, first, last }) {
  const size = Math.ceil(steps.length / (plot.width / 2));
  const count = Math.ceil(steps.length / size);
  const width = plot.width / count;
  const parts = (values) =>
    Array.from({ length: count }, (_, i) => values.slice(i * size, (i + 1) * size));
  const from = parts(first).map((part) => part[0]);
  const to = parts(last).map((part) => part.at(-1));
  const x = (i) => plot.left + i * width;
  const order = (a, b) => a[0] - b[0] || a[1] - b[1];
  const restarted = from[0][0] !== to.at(-1)[0];
  const name = ([attempt, step]) => number(step) + (restarted ? ` of attempt ${attempt}` : "");
  return {
    width,
    x,
    name,
    sums: (values) => parts(values).map(sum),
    // For each column, where in `values` its greatest is.
    peaks: (values) => parts(values).map((part, i) => i * size + part.indexOf(Math.max(...part))),
    at: (position) => clamp(Math.floor((position - plot.left) / width), 0, count - 1),
    title(i) {
      if (!order(from[i], to[i])) return `Step ${name(to[i])}`;
      const start = from[i][0] === to[i][0] ? number(from[i][1]) : name(from[i]);
      return `Steps ${start} to ${name(to[i])}`;
    },
    draw() {
      const gap = Math.max(roundUp(sum(steps) / (plot.width / 70)), 1);
      const labels = [];
      const restarts = [];
      to.forEach(([attempt, step], i) => {
        const round = Math.floor(step / gap) * gap;
        const [before] = to[i - 1] ?? from[0];
        if (attempt !== before) restarts.push(x(i));
        if (round >= from[i][1]) labels.push([x(i + 0.5), number(round)]);
      });
      const reach = restarts.length > plot.width / 40 ? 4 : plot.height; // or they hide the data
      plot.path("restarted", restarts.map((at) => `M${at} ${plot.bottom}v${-reach}`).join(""));
      plot.xAxis(labels);
      plot.text("", 0, plot.bottom + 17, "step", "start");
    },
    // The left and width of each stretch of columns with any of the finding's steps.
    covered({ attempt, steps: ranges }) {
      const stretches = [];
      const meets = (i, [a, b]) =>
        order(from[i], [attempt, b]) <= 0 && order([attempt, a], to[i]) <= 0;
      for (let i = 0; i < count; i++) {
        if (!ranges.some((range) => meets(i, range))) continue;
        if (stretches.at(-1)?.[1] === i) stretches.at(-1)[1]++;
        else stretches.push([i, i + 1]);
      }
      // A hang is in a step that never ended, so it goes on the last one that did.
      const before = to.findLastIndex(([a, step]) => a === attempt && step < ranges[0]?.[0]);
      if (!stretches.length && before >= 0) stretches.push([before, before + 1]);
      return stretches.map(([start, end]) => [x(start), x(end) - x(start)]);
    },
  };
}

CHARTS.steps = (plot, data) => {
  plot.size(24, 150);
  const axis = stepAxis(plot, data.axis);
  const counts = axis.sums(data.axis.steps);
  const means = (totals) => axis.sums(totals).map((total, i) => total / counts[i]);
  const mean = means(data.total);
  const phases = data.phases.map((phase) => ({ ...phase, mean: means(phase.total) }));
  const rest = mean.map((all, i) => Math.max(all - sum(phases.map((p) => p.mean[i])), 0));
  const layers = [...phases, { name: "the rest", look: "other", mean: rest }];
  const peaks = axis.peaks(data.worst);
  const worst = peaks.map((i) => data.worst[i]);
  const highest = Math.max(...worst);

  // A few long steps must not flatten all the others.
  const top = Math.min(highest * 1.05, quantile(mean, 0.95) * 1.6) || 1;
  const y = (seconds) => plot.bottom - Math.min(seconds / top, 1) * plot.height;
  const stairs = (values) => values.map((v, i) => `V${y(v)}H${axis.x(i + 1)}`).join("");
  const fill = (look, values) =>
    plot.path(`area ${look}`, `M${plot.left} ${plot.bottom}${stairs(values)}V${plot.bottom}z`);
  plot.yAxis(timeTicks(top, 5).map(([at, words]) => [y(at), words]));
  fill("worst", worst);
  for (let count = layers.length; count > 0; count--) {
    const heights = mean.map((_, i) => sum(layers.slice(0, count).map((layer) => layer.mean[i])));
    fill(layers[count - 1].look, heights);
  }
  const triangle = (v, i) => (v > top ? `M${axis.x(i + 0.5)} ${plot.top - 8}l4 7h-8z` : "");
  plot.path("beyond", worst.map(triangle).join(""));
  const at = worst.indexOf(highest);
  const words = `worst: ${duration(highest)}, step ${axis.name(data.worstAt[peaks[at]])}`;
  const half = words.length * 3.5;
  plot.text("strong", clamp(axis.x(at + 0.5), half, plot.right - half), 11, words);
  axis.draw();
  return {
    mark: (finding) => axis.covered(finding).map(([x, width]) => [x, plot.top, width, plot.height]),
    describe(x) {
      const i = axis.at(x);
      const shown = layers.filter((layer) => layer.mean[i] > mean[i] / 1000).reverse();
      const rows = shown.map((layer) => [layer.name, duration(layer.mean[i]), layer.look]);
      if (counts[i] === 1) return [axis.title(i), ["in all", duration(mean[i])], ...rows];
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
  const axis = stepAxis(plot, data.axis);
  const counts = axis.sums(data.axis.steps);
  const rows = data.rows.map((row, index) => {
    const [steps, totals] = [axis.sums(row.steps), axis.sums(row.total)];
    const cells = axis.peaks(row.worst).map((peak, i) => {
      const mean = totals[i] / steps[i];
      const shade = steps[i] ? data.shades.filter((from) => mean >= from && mean > 0).length : null;
      return { i, mean, shade, worst: row.worst[peak], rank: row.worstRank[peak], index };
    });
    return { ranks: row.ranks, y: plot.top + index * height, cells };
  });

  const gap = Number(height > 8);
  const paths = ["", ...data.shades.map(() => "")];
  for (const { y, cells } of rows) {
    let start = 0;
    for (const { i, shade } of cells) {
      if (cells[i + 1]?.shade === shade) continue;
      const width = (i + 1 - start) * axis.width;
      if (shade !== null) paths[shade] += box(axis.x(start), y, width, height - gap);
      start = i + 1;
    }
  }
  paths.forEach((d, shade) => plot.path(`area late${shade}`, d));

  // A single very late step is lost in a mean, or too small to see, so the worst get a ring.
  const least = Math.max(data.shades.at(-1), LEAST_SPIKE_S);
  const alone = ({ i, index, worst }) =>
    [-1, 1].every((side) => !(rows[index].cells[i + side]?.mean > worst / 2));
  const spikes = rows.flatMap(({ cells }) => cells.filter((c) => c.worst > least && alone(c)));
  for (const { i, index } of spikes.sort((a, b) => b.worst - a.worst).slice(0, MOST_SPIKES)) {
    plot.add("circle", "spike", { cx: axis.x(i + 0.5), cy: rows[index].y + height / 2, r: 5 });
  }

  // What the shades cannot say: which rank of a row it was, and which one hung.
  const rowOf = (rank) => rows.find(({ ranks: [low, high] }) => low <= rank && rank <= high);
  const written = [];
  for (const finding of data.named) {
    const [row, [stretch]] = [rowOf(finding.rank), axis.covered(finding)];
    if (!row || !stretch) continue;
    const half = finding.label.length * 3.5;
    const x = clamp(stretch[0] + stretch[1] / 2, plot.left + half, plot.right - half);
    const beside = row.y < plot.top + 18 ? row.y + height + 15 : row.y - 7;
    const y = height > 12 ? row.y + height / 2 + 4 : beside;
    if (written.some(([a, b]) => Math.abs(a - x) < 2 * half && Math.abs(b - y) < 14)) continue;
    written.push([x, y]);
    plot.text("strong", x, y, finding.label);
  }

  const every = 2 ** Math.max(Math.ceil(Math.log2(15 / height)), 0);
  rows.forEach(({ y, ranks }, index) => {
    const words = `${index ? "" : "rank "}${ranks[0]}`;
    if (index % every === 0) plot.text("", plot.left - 7, y + height / 2 + 4, words, "end");
  });
  axis.draw();
  return {
    mark(finding) {
      const named = [...new Set(finding.ranks.map(rowOf))].filter(Boolean);
      const bands = named.map(({ y }) => [y - 2, height + 4]);
      if (!bands.length) bands.push([plot.top, plot.height]);
      return axis.covered(finding).flatMap(([x, w]) => bands.map(([y, h]) => [x, y, w, h]));
    },
    describe(x, y) {
      const { ranks, cells } = rows[clamp(Math.floor((y - plot.top) / height), 0, rows.length - 1)];
      const cell = cells[axis.at(x)];
      const who = ranks[0] === ranks[1] ? `rank ${ranks[0]}` : `ranks ${ranks.join(" to ")}`;
      const title = `${axis.title(cell.i)}, ${who}`;
      if (cell.shade === null) return [title, ["no record", ""]];
      const look = `late${cell.shade}`;
      if (!cell.worst) return [title, ["on time", "", look]];
      if (counts[cell.i] === 1) return [title, [`rank ${cell.rank}`, duration(cell.worst), look]];
      const worst = [`at worst, rank ${cell.rank}`, duration(cell.worst)];
      return [title, ["late on average", duration(cell.mean), look], worst];
    },
  };
};

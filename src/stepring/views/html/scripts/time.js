// The charts along wall time.

const WALL_STOPS = 60;
const CLOCK_FROM_S = 100;
const CLOCK_GAPS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];

// A time into the run: a duration at first, and later hours, minutes and seconds.
const clock = (at) => (at < CLOCK_FROM_S ? duration(at) : hoursIn(Math.round(at * 10) / 10));

function hoursIn(seconds) {
  const ms = Math.round(seconds * 1000);
  const two = (value) => (value < 10 ? "0" : "") + value;
  return `${Math.floor(ms / 36e5)}:${two(Math.floor(ms / 6e4) % 60)}:${two((ms % 6e4) / 1000)}`;
}

function wallTicks(from, to, most) {
  if (to < CLOCK_FROM_S) return timeTicks(from, to, most);
  const least = (to - from) / most;
  const long = CLOCK_GAPS.find((gap) => gap >= least) ?? roundUp(least / 86400) * 86400;
  const gap = least > 10 ? long : Math.max(roundUp(least), 1e-3);
  return multiples(from, to, gap).map((at) => [at, hoursIn(at)]);
}

function wallAxis(plot) {
  const [from, to] = view.frame.time;
  const length = Math.max(to - from, 1e-6);
  const along = (seconds) => plot.left + ((seconds - from) / length) * plot.width;
  const x = (seconds) => clamp(along(seconds), plot.left, plot.right);
  const seconds = (at) => from + clamp((at - plot.left) / plot.width, 0, 1) * length;
  return {
    x,
    along,
    seconds,
    holds: (at) => from <= at && at <= to + length / 1e3,
    stops: count(WALL_STOPS, (i) => plot.left + ((i + 0.5) * plot.width) / WALL_STOPS),
    between: (a, b) => ofTime(seconds(a), seconds(Math.max(b, a + 1))),
    mark: ({ time: [start, end] }) =>
      start <= to && from <= end ? [[x(start), plot.top, x(end) - x(start), plot.height]] : [],
    draw() {
      plot.veil(...view.range.time.map(x));
      const labels = wallTicks(from, from + length, plot.width / 70);
      plot.xAxis(labels.map(([at, words]) => [x(at), words]));
    },
  };
}

CHARTS.timeline = (plot, { parts, attempts }) => {
  plot.size(20, 64);
  const axis = wallAxis(plot);
  const stretches = [];
  for (const attempt of attempts) {
    let start = attempt.start;
    for (const shares of attempt.stretches) {
      const length = sum(shares.map(([, seconds]) => seconds));
      const [left, right] = [axis.x(start), axis.x(start + length)];
      let y = plot.bottom;
      for (const [part, seconds] of right > left ? shares : []) {
        const height = (seconds / length) * plot.height;
        plot.path(`area ${parts[part].look}`, box(left, (y -= height), right - left, height));
      }
      if (right > left) stretches.push({ name: attempt.name, start, length, shares, left, right });
      start += length;
    }
    const [left, room] = [axis.x(attempt.start), axis.x(start) - axis.x(attempt.start)];
    const words = room > 90 ? attempt.name : attempt.name.split(" ")[1];
    if (room > words.length * 7 + 22) {
      if (axis.holds(attempt.start)) plot.path("tick", `M${left} 3V${plot.top}`);
      plot.text("", left + 8, 13, words, "start");
    }
  }
  const faults = attempts.filter(({ fault }) => fault && axis.holds(fault[0]));
  for (const { fault } of faults) plot.path("fault", `M${axis.x(fault[0])} ${plot.top}l-5 -9h10z`);
  axis.draw();
  if (stretches.length) axis.stops = stretches.map(({ left, right }) => (left + right) / 2);
  return {
    axis,
    describe(x, y) {
      const near = y < plot.top && faults.find(({ fault }) => Math.abs(axis.x(fault[0]) - x) < 7);
      if (near) return [`${near.name}, at ${clock(near.fault[0])}`, [near.fault[1], ""]];
      const stretch = stretches.findLast(({ left }) => left <= x);
      if (!stretch) return null;
      const about = stretch.shares.length > 1 ? "≈ " : "";
      const rows = stretch.shares.map(([part, seconds]) => {
        return [parts[part].name, about + duration(seconds), parts[part].look];
      });
      return [`${stretch.name}, from ${clock(stretch.start)}`, ...rows.reverse()];
    },
  };
};

CHARTS.lines = (plot, { unit, series }) => {
  plot.size(26, 64);
  const axis = wallAxis(plot);
  const [from, to] = view.frame.time;
  // The points in view, and where a line crosses the view's sides.
  const inView = (points) =>
    points.flatMap((point, i) => {
      const before = points[i - 1];
      if (!point) return [null];
      const crossed = before ? [from, to].filter((at) => before[0] < at && at < point[0]) : [];
      const share = (at) => (at - before[0]) / (point[0] - before[0]);
      const cuts = crossed.map((at) => [at, before[1] + share(at) * (point[1] - before[1])]);
      return axis.holds(point[0]) ? [...cuts, point] : cuts;
    });
  const lines = series.map(({ points }) => inView(points));
  const values = lines.flatMap((points) => points.filter(Boolean).map(([, value]) => value));
  const y = values.length && valueScale(plot, values);
  plot.text("", plot.left - 7, 16, unit, "end");
  lines.forEach((points, index) => {
    const pen = (i) => (points[i - 1] ? "L" : "M");
    const parts = points.map((p, i) => (p ? `${pen(i)}${axis.x(p[0])} ${y(p[1])}h0` : ""));
    plot.path(`line ${series[index].look}`, parts.join(""));
  });
  axis.draw();
  return {
    axis,
    describe(x) {
      const at = axis.seconds(x);
      const rows = series.flatMap(({ name, look, points }) => {
        const after = points.findIndex((point) => point && point[0] >= at);
        const sides = after < 0 ? [points.findLast(Boolean)] : [points[after - 1], points[after]];
        const away = (point) => (point ? Math.abs(axis.along(point[0]) - x) : Infinity);
        const nearest = sides.reduce((a, b) => (away(b) < away(a) ? b : a));
        const onLine = sides.filter(Boolean).length === 2;
        return onLine || away(nearest) < 12 ? [[name, number(nearest[1]), look]] : [];
      });
      return [`At ${clock(at)}`, ...(rows.length ? rows : [["no record", ""]])];
    },
  };
};

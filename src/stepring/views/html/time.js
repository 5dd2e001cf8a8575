// The charts along wall time.

function wallAxis(plot, wall) {
  const x = (seconds) => plot.left + clamp(seconds / wall, 0, 1) * plot.width;
  return {
    x,
    seconds: (at) => ((at - plot.left) / plot.width) * wall,
    draw: () => plot.xAxis(timeTicks(wall, plot.width / 70).map(([at, words]) => [x(at), words])),
    mark: ({ time: [start, end] }) => [[x(start), plot.top, x(end) - x(start), plot.height]],
  };
}

CHARTS.timeline = (plot, { wall, attempts }) => {
  plot.size(20, 52);
  const axis = wallAxis(plot, wall);
  const stretches = [];
  for (const attempt of attempts) {
    let start = attempt.start;
    for (const buckets of attempt.stretches) {
      const length = sum(buckets.map(([, seconds]) => seconds));
      const [left, right] = [axis.x(start), axis.x(start + length)];
      let y = plot.bottom;
      for (const [bucket, seconds] of buckets) {
        const height = (seconds / length) * plot.height;
        plot.path(`area ${bucket}`, box(left, (y -= height), right - left, height));
      }
      stretches.push({ name: attempt.name, start, buckets });
      start += length;
    }
    const [left, room] = [axis.x(attempt.start), axis.x(start) - axis.x(attempt.start)];
    const words = room > 90 ? attempt.name : attempt.name.split(" ")[1];
    if (room > words.length * 7 + 22) {
      plot.path("tick", `M${left} 3V${plot.top}`);
      plot.text("", left + 8, 13, words, "start");
    }
  }
  const faults = attempts.filter((attempt) => attempt.fault);
  for (const { fault } of faults) plot.path("fault", `M${axis.x(fault[0])} ${plot.top}l-5 -9h10z`);
  axis.draw();
  return {
    mark: axis.mark,
    describe(x, y) {
      const near = y < plot.top && faults.find(({ fault }) => Math.abs(axis.x(fault[0]) - x) < 7);
      if (near) return [`${near.name}, at ${duration(near.fault[0])}`, [near.fault[1], ""]];
      const stretch = stretches.findLast(({ start }) => start <= axis.seconds(x));
      if (!stretch) return null;
      const rows = stretch.buckets.map(([bucket, seconds]) => [bucket, duration(seconds), bucket]);
      return [`${stretch.name}, from ${duration(stretch.start)}`, ...rows.reverse()];
    },
  };
};

CHARTS.lines = (plot, { wall, unit, series }) => {
  plot.size(26, 64);
  const axis = wallAxis(plot, wall);
  const values = series.flatMap(({ points }) => points.filter(Boolean).map(([, value]) => value));
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  const low = least > most / 2 ? least : Math.min(least, 0);
  const high = most > low ? most : low + 1;
  const y = (value) => plot.bottom - ((value - low) / (high - low)) * plot.height;
  const short = Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 5 });
  const whole = Number(values.every(Number.isInteger));
  plot.yAxis(ticks(low, high, 4, 1, whole).map((value) => [y(value), short.format(value)]));
  plot.text("", plot.left - 7, 16, unit, "end");
  for (const { look, points } of series) {
    const pen = (i) => (points[i - 1] ? "L" : "M");
    const parts = points.map((p, i) => (p ? `${pen(i)}${axis.x(p[0])} ${y(p[1])}h0` : ""));
    plot.path(`line ${look}`, parts.join(""));
  }
  axis.draw();
  return {
    mark: axis.mark,
    describe(x) {
      const rows = series.flatMap(({ name, look, points }) => {
        const away = (point) => (point ? Math.abs(axis.x(point[0]) - x) : Infinity);
        const nearest = points.reduce((a, b) => (away(b) < away(a) ? b : a), null);
        return away(nearest) < 12 ? [[name, number(nearest[1]), look]] : [];
      });
      return rows.length ? [`At ${duration(axis.seconds(x))}`, ...rows] : null;
    },
  };
};

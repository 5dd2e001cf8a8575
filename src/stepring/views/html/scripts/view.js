// The run's steps, and what the reader is looking at: a range of them, some ranks, a finding.

function decode(text, Type) {
  return new Type(Uint8Array.from(atob(text), (each) => each.charCodeAt(0)).buffer);
}

// The inverse of `packed` in _packing.py.
const unpack = (text) =>
  Float64Array.from(decode(text, Uint16Array), (code) => code && 2 ** ((code - 32768) / 1536));
const inRows = (values, length) =>
  count(values.length / length || 0, (i) => values.subarray(i * length, (i + 1) * length));

// A column is some consecutive steps. `edges` has how many steps came before each, and then all.
// A moment is an attempt and a step.
const RUN = JSON.parse(byId("run").text);
const COLUMNS = RUN.first.length;
const order = (a, b) => a[0] - b[0] || a[1] - b[1];
const stepsIn = (low, high = low + 1) => RUN.edges[high] - RUN.edges[low];
const stepName = ([attempt, step]) =>
  number(step) + (RUN.attempts > 1 ? ` of attempt ${attempt}` : "");

function stepsName(from, to) {
  if (!order(from, to)) return `step ${stepName(to)}`;
  if (from[0] === to[0]) return `steps ${number(from[1])} to ${stepName(to)}`;
  return `step ${stepName(from)} to step ${stepName(to)}`;
}
const columnsName = (low, high) => stepsName(RUN.first[low], RUN.last[high - 1]);
const capital = (text) => text[0].toUpperCase() + text.slice(1);

// The mean of a step, from the means of columns.
function meanOf(means, low, high) {
  let total = 0;
  for (let i = low; i < high; i++) total += means[i] * stepsIn(i);
  return total / stepsIn(low, high);
}

const meets = (i, from, to) => order(RUN.first[i], to) <= 0 && order(from, RUN.last[i]) <= 0;

// Each stretch of columns with any of a finding's steps.
const covered = (finding) => (finding.stretches ??= findStretches(finding));

function findStretches({ attempt, steps }) {
  const stretches = [];
  for (let i = 0; i < COLUMNS; i++) {
    if (!steps.some(([a, b]) => meets(i, [attempt, a], [attempt, b]))) continue;
    if (stretches.at(-1)?.[1] === i) stretches.at(-1)[1]++;
    else stretches.push([i, i + 1]);
  }
  // A hang is in a step that never ended, so it goes on the last one that did.
  const before = RUN.last.findLastIndex(([a, step]) => a === attempt && step < steps[0]?.[0]);
  return stretches.length || before < 0 ? stretches : [[before, before + 1]];
}

// A range is the columns from `low` up to `high`, and the `time` that they took.
const WHOLE = { low: 0, high: COLUMNS, time: [0, RUN.wall] };
const ofColumns = (low, high) => ({ low, high, time: [RUN.start[low], RUN.end[high - 1]] });

// With no step in that time, it has the one before.
function ofTime(start, end) {
  const high = Math.min(Math.max(RUN.start.findLastIndex((at) => at < end) + 1, 1), COLUMNS);
  const low = RUN.end.findIndex((at) => at > start);
  return { low: Math.max(low < 0 || low >= high ? high - 1 : low, 0), high, time: [start, end] };
}

// By how many steps come before. It takes in the whole of a column.
function ofPlaces(from, to) {
  const low = clamp(
    RUN.edges.findLastIndex((edge) => edge <= from),
    0,
    COLUMNS - 1,
  );
  const high = RUN.edges.findIndex((edge) => edge >= to);
  return ofColumns(low, high < 0 ? COLUMNS : Math.max(high, low + 1));
}

// Figures are of `range`. Charts show `frame`, which may add some context to it.
const view = { range: WHOLE, frame: WHOLE, picked: [], finding: null, measure: null };
const watchers = [];

function update(changes) {
  Object.assign(view, changes);
  for (const watch of watchers) watch();
}

const zoom = (range) => update({ range, frame: range, finding: null });

function goTo(finding) {
  const stretches = covered(finding);
  let range = ofTime(...finding.time);
  let frame = range;
  if (stretches.length) {
    range = ofColumns(stretches[0][0], stretches.at(-1)[1]);
    const margin = Math.max(stepsIn(range.low, range.high) / 6, 12);
    frame = ofPlaces(RUN.edges[range.low] - margin, RUN.edges[range.high] + margin);
    if (finding.lasts) range.time[1] = Math.max(range.time[1], finding.time[1]);
    frame.time[1] = Math.max(frame.time[1], range.time[1]);
  } else if (!(range.time[1] > range.time[0])) {
    range = frame = WHOLE;
  }
  const picked = finding.ranks.filter(isKept).slice(0, MOST_PICKED);
  const measure = RUN.measures.findIndex(({ name }) => name === finding.phase);
  update({ range, frame, finding, picked, measure: measure < 0 ? null : measure });
}

// Scales the range about `pivot`, a share of the way along it, and moves it by `shift` lengths.
function rescale(factor, shift = 0, pivot = 0.5) {
  const { low, high, time } = view.range;
  const [from, to] = COLUMNS ? [RUN.edges[low], RUN.edges[high]] : time;
  const all = COLUMNS ? RUN.edges.at(-1) : RUN.wall;
  const length = Math.max((to - from) * factor, all / 1e9);
  if (length >= all) return zoom(WHOLE);
  const moved = from + (to - from - length) * pivot + shift * length;
  const start = clamp(moved, 0, all - length);
  if (!COLUMNS) return zoom(ofTime(start, start + length));
  // To the nearest edges, and always by a column at least.
  const nearest = (place) => {
    const after = Math.max(
      RUN.edges.findIndex((edge) => edge >= Math.min(place, all)),
      1,
    );
    return after - (place - RUN.edges[after - 1] <= RUN.edges[after] - place);
  };
  let [a, b] = [nearest(start), nearest(start + length)];
  if (a === low && b === high) {
    const [way, wider] = [Math.sign(shift), Math.sign(factor - 1)];
    if (a + way >= 0 && b + way <= COLUMNS) [a, b] = [a + way - wider, b + way + wider];
  }
  a = clamp(a, 0, COLUMNS - 1);
  zoom(ofColumns(a, clamp(b, a + 1, COLUMNS)));
}

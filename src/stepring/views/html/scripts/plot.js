// What all charts share: SVG, scales, axes and the tooltip. Data only ever becomes a text node.

// By `data-chart`: a function of a Plot and the figure's data. It draws, and gives its `axis` and
// `describe(x, y)` for the tooltip. It may give `lanes` (heights for the keyboard), `rankAt(x, y)`,
// and its own `mark(finding)` in place of the axis's.
const CHARTS = {};

const number = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 2 });
const sum = (values) => values.reduce((a, b) => a + b, 0);
const count = (length, each) => Array.from({ length }, (_, i) => each(i));
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const quantile = (values, q) =>
  [...values].sort((a, b) => a - b)[Math.floor(q * (values.length - 1))];

// A name, its seconds, and the seconds from which it is used.
const UNITS = [
  ["h", 3600, 7200],
  ["min", 60, 180],
  ["s", 1, 0.9995],
  ["ms", 1e-3, 9.995e-4],
  ["us", 1e-6],
];
const unitFor = (seconds) => UNITS.find(([, , from]) => seconds >= from) ?? UNITS.at(-1);

function duration(seconds, [name, size] = unitFor(seconds)) {
  return seconds ? `${Number((seconds / size).toPrecision(3))} ${name}` : "0";
}

// A value of any size, such as a loss or a rate.
function figure(value, digits = 4) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) {
    return Number(value.toPrecision(digits)).toExponential();
  }
  const notation = size >= 1e4 ? "compact" : "standard";
  return value.toLocaleString("en-US", { notation, maximumSignificantDigits: digits });
}

// `children` are nodes, or strings that become text.
function element(selector, ...children) {
  const [name, ...classes] = selector.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  node.append(...children);
  return node;
}

// The least of 1, 2, 5, 10, 20... that is at least `value`.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= value * 0.999);
}

function multiples(low, high, gap) {
  const first = Math.ceil(low / gap);
  return count(clamp(Math.floor(high / gap) - first + 1, 0, 99), (i) => (first + i) * gap + 0);
}

const ticks = (low, high, most, unit = 1, least = 0) =>
  multiples(low, high, Math.max(roundUp((high - low) / unit / most) * unit, least));

function timeTicks(low, high, most) {
  const [name, size] = unitFor(high);
  const label = (at) => (at ? `${Number((at / size).toPrecision(10))} ${name}` : "0");
  return ticks(low, high, most, size).map((at) => [at, label(at)]);
}

// Gives the height of a value, on a scale with room for `values`.
function valueScale(plot, values) {
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  let [low, high] = [least > most / 2 ? least : Math.min(least, 0), most];
  if (high - low <= Math.abs(high) * 1e-4)
    [low, high] = [Math.min(low, 0), Math.max(high, 0) * 1.2];
  if (high === low) high = 1;
  const y = (value) => plot.bottom - clamp((value - low) / (high - low), 0, 1) * plot.height;
  const whole = Number(values.every(Number.isInteger));
  plot.yAxis(ticks(low, high, 4, 1, whole).map((value) => [y(value), figure(value, 6)]));
  return y;
}

function timeScale(plot, top) {
  const y = (seconds) => plot.bottom - Math.min(seconds / top, 1) * plot.height;
  plot.yAxis(timeTicks(0, top, plot.height / 28).map(([at, words]) => [y(at), words]));
  return y;
}

const box = (x, y, width, height) => `M${x} ${y}h${width}v${height}h${-width}z`;

class Plot {
  constructor(figure) {
    this.svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    this.svg.setAttribute("aria-hidden", "true");
    this.outerWidth = Math.max(figure.clientWidth, 240);
    this.left = 58;
    this.right = this.outerWidth - 8;
    this.width = this.right - this.left;
  }

  size(top, height, below = 22) {
    Object.assign(this, { top, height, bottom: top + height });
    this.svg.setAttribute("viewBox", `0 0 ${this.outerWidth} ${top + height + below}`);
  }

  add(name, look, attributes) {
    const node = this.svg.appendChild(document.createElementNS(this.svg.namespaceURI, name));
    for (const [key, value] of Object.entries({ class: look, ...attributes })) {
      node.setAttribute(key, value);
    }
    return node;
  }

  path(look, d) {
    return this.add("path", look, { d });
  }

  text(look, x, y, words, anchor = "middle") {
    this.add("text", look, { x, y, "text-anchor": anchor }).textContent = words;
  }

  // Fades what lies outside `from` to `to`, and is there only as context.
  veil(from, to) {
    const side = (a, b) => (b - a > 0.5 ? box(a, this.top, b - a, this.height) : "");
    this.path("veil", side(this.left, from) + side(to, this.right));
  }

  // Each tick is a position and its label.
  yAxis(labels) {
    for (const [y, words] of labels) {
      this.path("grid", `M${this.left} ${y}H${this.right}`);
      this.text("", this.left - 7, y + 4, words, "end");
    }
  }

  xAxis(labels) {
    let free = 0;
    for (const [x, words] of labels) {
      const half = words.length * 3.4;
      const centre = Math.min(x, this.outerWidth - half);
      if (centre - half < free) continue;
      this.path("tick", `M${x} ${this.bottom}v4`);
      this.text("", centre, this.bottom + 17, words);
      free = centre + half + 10;
    }
  }
}

// `lines` is a title, then entries of a label, a value, and perhaps a swatch's look.
function showTooltip(lines, x, y) {
  byId("tooltip")?.remove();
  if (!lines) return;
  const row = ([label, value, look]) =>
    element("div", look ? element(`i.${look}`) : "", element("span", label), element("b", value));
  const tip = element("div", element("strong", lines[0]), ...lines.slice(1).map(row));
  document.body.append(Object.assign(tip, { id: "tooltip", ariaHidden: "true" }));
  const place = (at, size, room) =>
    clamp(at + 14 + size < room ? at + 14 : at - 14 - size, 4, Math.max(room - size - 4, 4));
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.left = `${place(x, tip.offsetWidth, clientWidth) + scrollX}px`;
  tip.style.top = `${place(y, tip.offsetHeight, clientHeight) + scrollY}px`;
}

// What all charts share: SVG, scales, axes and the tooltip. Data only ever becomes a text node.

// By `data-chart`: a function of a Plot and the figure's data. It draws, and gives
// `describe(x, y)` for the tooltip and `mark(finding)` for the rectangles that a finding covers.
const CHARTS = {};

const number = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 2 });
const sum = (values) => values.reduce((a, b) => a + b, 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const quantile = (values, q) =>
  [...values].sort((a, b) => a - b)[Math.floor(q * (values.length - 1))];

// A name, its seconds, and the seconds from which it is used.
const UNITS = [["h", 3600, 7200], ["min", 60, 180], ["s", 1, 1], ["ms", 1e-3, 1e-3], ["us", 1e-6]];
const unitFor = (seconds) => UNITS.find(([, , from]) => seconds >= from) ?? UNITS.at(-1);

function duration(seconds, [name, size] = unitFor(seconds)) {
  return seconds ? `${Number((seconds / size).toPrecision(3))} ${name}` : "0";
}

// The least of 1, 2, 5, 10, 20... that is at least `value`.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= value * 0.999);
}

function ticks(low, high, most, unit = 1, least = 0) {
  const gap = Math.max(roundUp((high - low) / unit / most) * unit, least);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function timeTicks(seconds, most) {
  const unit = unitFor(seconds);
  return ticks(0, seconds, most, unit[1]).map((at) => [at, duration(at, unit)]);
}

const box = (x, y, width, height) => `M${x} ${y}h${width}v${height}h${-width}z`;

class Plot {
  constructor(figure) {
    this.svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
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
function showTooltip(lines, event) {
  document.getElementById("tooltip")?.remove();
  if (!lines) return;
  const child = (parent, name, textContent = "", className = "") =>
    parent.appendChild(Object.assign(document.createElement(name), { textContent, className }));
  const tip = Object.assign(child(document.body, "div"), { id: "tooltip" });
  child(tip, "strong", lines[0]);
  for (const [label, value, look] of lines.slice(1)) {
    const row = child(tip, "div");
    if (look) child(row, "i", "", look);
    child(row, "span", label);
    child(row, "b", value);
  }
  const place = (at, size, room) => Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 4);
  const { clientWidth } = document.documentElement;
  tip.style.left = `${place(event.clientX, tip.offsetWidth, clientWidth) + scrollX}px`;
  tip.style.top = `${place(event.clientY, tip.offsetHeight, innerHeight) + scrollY}px`;
}

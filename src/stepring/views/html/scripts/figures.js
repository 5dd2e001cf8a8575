// Draws each chart for the view, and lets a pointer or the keyboard read it and zoom.

const LEAST_DRAG = 6;

class Figure {
  constructor(node) {
    this.node = node;
    this.data = JSON.parse(node.firstElementChild.text);
    this.lane = 0;
    Object.assign(node, { tabIndex: 0, role: "application", ariaRoleDescription: "chart" });
    node.setAttribute("aria-describedby", "keys");
    node.onpointerdown = (event) => this.press(event);
    node.onpointermove = (event) => this.move(event);
    node.onpointerup = (event) => this.release(event);
    // A finger leaves as it lifts, so its tooltip stays until the next touch.
    node.onpointerleave = (event) => event.pointerType === "touch" || showTooltip(null);
    node.onpointercancel = () => this.rest();
    node.onblur = () => node.querySelector(".cursor") && this.rest();
    node.ondblclick = () => zoom(WHOLE);
    node.onfocus = () => node.matches(":focus-visible") && this.read();
    node.addEventListener("keydown", (event) => this.key(event) && event.preventDefault());
  }

  draw() {
    const plot = new Plot(this.node);
    this.chart = CHARTS[this.node.dataset.chart](plot, this.data);
    if (this.frame !== view.frame) this.stop = 0;
    this.plot?.svg.remove();
    this.node.append(plot.svg);
    Object.assign(this, { plot, frame: view.frame, anchor: null });
    this.mark(view.finding);
  }

  // Replaces the rectangles of one look.
  outline(look, boxes) {
    this.plot.svg.querySelectorAll(`.${look}`).forEach((node) => node.remove());
    for (const [x, y, width, height] of boxes) this.plot.add("rect", look, { x, y, width, height });
  }

  mark(finding) {
    const boxes = finding ? (this.chart.mark ?? this.chart.axis.mark)(finding) : [];
    const wider = ([x, y, width, height]) => [
      x - Math.max(8 - width, 0) / 2,
      y,
      Math.max(width, 8),
      height,
    ];
    this.outline("mark", boxes.map(wider));
    this.plot.svg.append(...this.plot.svg.querySelectorAll(".strong")); // labels stay on top
  }

  select(x) {
    const { anchor, plot } = this;
    const boxes = [[Math.min(x, anchor), plot.top, Math.abs(x - anchor), plot.height]];
    this.outline("selection", anchor === null ? [] : boxes);
  }

  rest() {
    this.anchor = null;
    this.outline("selection", []);
    this.outline("cursor", []);
    showTooltip(null);
  }

  zoomTo(x) {
    zoom(this.chart.axis.between(Math.min(x, this.anchor), Math.max(x, this.anchor)));
  }

  point({ clientX, clientY }) {
    const { left, top } = this.node.getBoundingClientRect();
    return [clamp(clientX - left, this.plot.left, this.plot.right), clientY - top];
  }

  press(event) {
    if (event.button) return;
    this.node.setPointerCapture(event.pointerId);
    [this.anchor] = this.point(event);
    this.move(event);
  }

  move(event) {
    const [x, y] = this.point(event);
    if (event.buttons) this.select(x);
    showTooltip(this.chart.describe(x, y), event.clientX, event.clientY);
  }

  release(event) {
    if (this.anchor === null) return;
    const [x, y] = this.point(event);
    if (Math.abs(x - this.anchor) >= LEAST_DRAG) {
      this.zoomTo(x);
      showTooltip(null);
    } else if (this.chart.rankAt && event.pointerType !== "touch") {
      togglePick(this.chart.rankAt(x, y));
    }
    this.anchor = null;
    this.select(x);
  }

  // Where the keyboard is.
  get cursor() {
    const { axis, lanes = [this.plot.top + this.plot.height / 2] } = this.chart;
    this.stop = clamp(this.stop, 0, axis.stops.length - 1);
    this.lane = clamp(this.lane, 0, lanes.length - 1);
    return [axis.stops[this.stop], lanes[this.lane]];
  }

  read() {
    const [[x, y], { plot, chart }] = [this.cursor, this];
    const across = chart.lanes ? [[plot.left, y, plot.width, 0.5]] : [];
    this.outline("cursor", [[x, plot.top, 0.5, plot.height], ...across]);
    this.select(x);
    const lines = chart.describe(x, y);
    const { left, top } = this.node.getBoundingClientRect();
    showTooltip(lines, left + x, top + y);
    const rows = (lines ?? []).slice(1).map(([label, value]) => `${label} ${value}`.trim());
    byId("spoken").textContent = [lines?.[0], ...rows].join(". ");
  }

  // Whether the key was one of the chart's.
  key({ key, shiftKey, ctrlKey, metaKey, altKey }) {
    if (ctrlKey || metaKey || altKey) return false;
    const [[x, y], { plot, chart }] = [this.cursor, this];
    const all = chart.axis.stops.length;
    const page = Math.ceil(all / 10);
    const along = {
      ArrowLeft: -1,
      ArrowRight: 1,
      PageUp: -page,
      PageDown: page,
      Home: -all,
      End: all,
    };
    const down = chart.lanes ? { ArrowUp: -1, ArrowDown: 1 } : {};
    if (key in along) {
      this.anchor = shiftKey ? (this.anchor ?? x) : null;
      this.stop += along[key];
    } else if (key in down) {
      this.lane += down[key];
    } else if (key === "Enter" && this.anchor !== null) {
      this.zoomTo(x);
    } else if ((key === "Enter" || key === " ") && chart.rankAt) {
      togglePick(chart.rankAt(x, y));
    } else if (["+", "=", "-"].includes(key)) {
      const share = (x - plot.left) / plot.width;
      rescale(key === "-" ? 2 : 0.5, 0, share);
      this.stop = Math.floor(share * this.chart.axis.stops.length);
    } else if (key === "0") {
      zoom(WHOLE);
    } else if (key === "Escape") {
      this.rest();
      return true;
    } else {
      return false;
    }
    this.read();
    return true;
  }
}

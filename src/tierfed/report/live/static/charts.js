// Line charts over rounds. Pointing at one reads off a round.

import { count, make } from "./text.js";

const HEIGHT = 150, LEFT = 46, TOP = 8, BOTTOM = 22;
const TONES = ["main", "second", "good"];

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Round numbers from below `low` to above `high`.
function ticks(low, high, most, whole) {
  const rough = (high - low || Math.abs(high) || 1) / most, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].map((factor) => factor * power).find((one) => one >= rough), whole ? 1 : 0);
  const first = Math.floor(low / step + 1e-9), last = Math.max(Math.ceil(high / step - 1e-9), first + 1);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

export class Chart {
  constructor(title) {
    this.legend = make("ul", "legend");
    this.picture = shape("svg", { role: "img", "aria-label": `${title}, by round` });
    this.element = make("figure", "card", make("h2", "", title), this.legend, this.picture);
    this.picture.addEventListener("pointermove", (event) => this.point(event.clientX));
    this.picture.addEventListener("pointerleave", () => this.point(null));
    new ResizeObserver(([entry]) => { this.width = entry.contentRect.width; this.draw(); }).observe(this.picture);
  }

  // `lines` have a name, points and a way to write a value. `axis` writes the ticks.
  show(lines, rounds, { axis, fromZero = false, whole = false }) {
    Object.assign(this, { lines, rounds, axis, fromZero, whole });
    this.draw();
  }

  draw() {
    if (!this.width || !this.lines) return;
    const values = this.lines.flatMap((line) => line.points.map((point) => point[1]));
    const rows = ticks(this.fromZero ? 0 : Math.min(...values), Math.max(...values), 3, this.whole);
    const floor = HEIGHT - BOTTOM, right = this.width - 6;
    const end = Math.max(this.rounds || 1, ...this.lines.map((line) => line.points.at(-1)[0]));
    this.x = (round) => LEFT + (round / end) * (right - LEFT);
    this.y = (value) => floor - ((value - rows[0]) / (rows.at(-1) - rows[0])) * (floor - TOP);
    const parts = rows.flatMap((value) => [
      shape("line", { x1: LEFT, x2: right, y1: this.y(value), y2: this.y(value) }),
      shape("text", { x: LEFT - 7, y: this.y(value) + 4, "text-anchor": "end" }, this.axis(value)),
    ]);
    for (const round of ticks(0, end, 4, true).filter((one) => one <= end)) {
      parts.push(shape("text", { x: this.x(round), y: HEIGHT - 4, "text-anchor": "middle" }, count(round)));
    }
    this.lines.forEach(({ points }, index) => {
      const path = points.map(([round, value]) => `${this.x(round).toFixed(1)},${this.y(value).toFixed(1)}`).join(" ");
      const base = `${this.x(points.at(-1)[0])},${floor} ${this.x(points[0][0])},${floor}`;
      if (!index) parts.push(shape("polygon", { class: TONES[0], points: `${path} ${base}` }));
      parts.push(shape("polyline", { class: TONES[index], points: path }));
    });
    this.marks = shape("g", {});
    this.picture.replaceChildren(...parts, this.marks);
    this.point(this.pointer ?? null);
  }

  point(clientX) {
    if (!this.marks) return;
    this.pointer = clientX;
    const x = clientX === null ? null : clientX - this.picture.getBoundingClientRect().left;
    const gap = (point) => Math.abs(this.x(point[0]) - x);
    const chosen = this.lines.map(({ points }) => (x === null ? points.at(-1) : points.reduce((a, b) => (gap(b) < gap(a) ? b : a))));
    this.marks.replaceChildren(
      ...chosen.map(([round, value], index) => shape("circle", { class: TONES[index], cx: this.x(round), cy: this.y(value), r: 4 })),
    );
    this.legend.replaceChildren(
      ...this.lines.map((line, index) => make("li", TONES[index], make("i"), `${line.name} ${line.write(chosen[index][1])}`.trim())),
      ...(x === null ? [] : [make("li", "", `round ${count(chosen[0][0])}`)]),
    );
  }
}

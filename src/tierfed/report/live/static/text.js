// Elements and figures. Text reaches the page only as text nodes, and the page's policy forbids any other way.

export const byId = (id) => document.getElementById(id);

export function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

const drawn = new WeakMap();

// Rebuilds an element only when what it shows has changed, so that selections and focus last.
export function fill(element, facts, build) {
  const key = JSON.stringify(facts);
  if (drawn.get(element) === key) return;
  drawn.set(element, key);
  element.replaceChildren(...build(facts));
}

export const count = (number) => number.toLocaleString("en");
export const counted = (number, thing) => `${count(number)} ${thing}${number === 1 ? "" : "s"}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const short = (number, digits = 3) => {
  const rounded = Number(number.toPrecision(digits)), magnitude = Math.abs(rounded);
  return magnitude >= 1e6 || (magnitude && magnitude < 1e-4) ? rounded.toExponential() : String(rounded);
};

export function size(bytes) {
  const step = Math.min(Math.max(Math.floor(Math.log10(bytes * 1.0005) / 3), 0), 4);
  return `${short(bytes / 1000 ** step)}\u00a0${["B", "kB", "MB", "GB", "TB"][step]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${short(seconds * 1000)} ms`;
  if (seconds < 120) return `${short(seconds, 2)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${short(seconds / 3600, 2)} h`;
}

export const score = (name, value) => (name === "metrics/accuracy" ? `${short(value * 100, 4)}%` : short(value));

export function clock(seconds) {
  const when = new Date(seconds * 1000), today = when.toDateString() === new Date().toDateString();
  return today ? when.toLocaleTimeString("en-GB") : when.toLocaleDateString("en-GB", { day: "numeric", month: "short" });
}

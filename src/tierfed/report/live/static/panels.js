// Everything on the page but the map.

import { Chart } from "./charts.js";
import { AWAY, DOINGS } from "./map.js";
import { byId, capital, clock, count, counted, duration, fill, make, score, short, size } from "./text.js";

const STATES = { running: "good", done: "main", waiting: "warn", failed: "bad" };
const EVENTS = { joined: "good", moved: "main", refused: "bad", revoked: "bad", isolated: "bad", declined: "warn", "job failed": "bad", "job done": "good" };
const SUMS = { masked: "Sums are masked", paillier: "Sums are encrypted", plain: "Sums are in the clear" };
const LEADING = ["f1", "accuracy", "roc_auc", "r2", "rmse"].map((name) => `metrics/${name}`);
const LISTED = 50;

const wordFor = (scene, name) => scene.words[name.replace("metrics/", "")] ?? name.replace("metrics/", "");
const newest = (points) => points?.at(-1)[1];

export function showJob({ job }) {
  byId("title").textContent = job ? job.description || "Getting ready" : "No job yet";
  Object.assign(byId("state"), { textContent: capital(job?.state ?? "idle"), className: `pill ${STATES[job?.state] ?? ""}` });
  const waits = ["running", "waiting", "queued"].includes(job?.state);
  byId("why").textContent = !job ? "Start one with tierfed submit." : job.why && waits ? `Waiting for ${job.why}.` : job.why ?? "";
  document.title = job?.rounds ? `${job.round}/${job.rounds} · tierfed` : "tierfed";
}

function roundFigure({ job, curves }) {
  if (!job?.rounds) return ["Round", job ? count(job.round) : "–", "", ""];
  const recent = (curves.seconds ?? []).slice(-5), pace = recent.reduce((sum, point) => sum + point[1], 0) / recent.length;
  const left = job.state === "running" && job.round < job.rounds && pace;
  const note = left ? `About ${duration(Math.max(pace * (job.rounds - job.round), 1))} of training left` : pace ? `${duration(pace)} a round` : "";
  return ["Round", count(job.round), `of ${count(job.rounds)}`, note, job.round / job.rounds];
}

function scoreFigure(scene) {
  const { job, curves } = scene, final = job?.scores ?? {};
  const name = LEADING.find((one) => one in final) ?? LEADING.find((one) => one in curves);
  if (name in final) return [wordFor(scene, name), score(name, final[name]), "", "Of the finished model"];
  const points = curves[name ?? "loss"];
  if (!points) return ["Score", "–", "", scene.privacy ? "A private job is scored once, at its end" : "None yet"];
  return [wordFor(scene, name ?? "loss"), score(name, newest(points)), "", `At round ${count(points.at(-1)[0])}`];
}

function privacyFigure({ privacy, job }) {
  if (!privacy) return ["Privacy spent", "–", "", job?.aggregation ? `No differential privacy. ${SUMS[job.aggregation]}` : ""];
  const { spent, epsilon, delta, unit } = privacy;
  return ["Privacy spent", `ε ${short(spent)}`, `of ${short(epsilon)}`, `For each ${unit}, with δ ${short(delta)}`, spent / epsilon];
}

function trafficFigure({ traffic }) {
  if (!traffic) return ["Traffic", "–", "", ""];
  const both = (up, down) => `↑\u00a0${size(up)} ↓\u00a0${size(down)}`;
  const note = `Devices ${both(traffic.device_up, traffic.device_down)}\nEdges ${both(traffic.edge_up, traffic.edge_down)}`;
  return ["Traffic", size(Object.values(traffic).reduce((a, b) => a + b)), "", note];
}

export function showFigures(scene) {
  const { present, enrolled } = scene.devices, used = scene.edges.filter((edge) => edge.devices).length;
  const devices = ["Devices present", count(present), `of ${count(enrolled)}`, `At ${counted(used, "edge")}`, enrolled ? present / enrolled : 0];
  const figures = [roundFigure(scene), devices, scoreFigure(scene), privacyFigure(scene), trafficFigure(scene)];
  fill(byId("figures"), figures, () => figures.map(([title, value, unit, note, share]) => {
    const bar = share === undefined ? null : make("div", "bar", make("i"));
    if (bar) bar.firstChild.style.width = `${Math.min(share, 1) * 100}%`;
    const notes = note.split("\n").map((line) => make("p", "soft small", line));
    return make("div", "card", make("h2", "", title), make("p", "big", value, " ", make("small", "", unit)), bar, ...notes);
  }));
}

const charts = new Map();

export function showCharts(scene) {
  const { curves } = scene, scores = Object.keys(curves).filter((name) => name.startsWith("metrics/") && name !== "metrics/loss");
  const errors = ["metrics/rmse", "metrics/mae"].filter((name) => name in curves); // They have a scale of their own.
  const shares = [...new Set([...LEADING.filter((name) => name in curves), ...scores])].slice(0, 3);
  const named = (names) => names.map((name) => [name, wordFor(scene, name), (value) => score(name, value)]);
  const wanted = [
    ["Loss", [["loss", "Training", short], ["validation_loss", "Validation", short]], { axis: (value) => short(value, 4) }],
    ["Scores", named(errors.length ? errors : shares), { axis: (value) => short(value, 4) }],
    ["Devices counted", [["devices", "", count]], { axis: count, fromZero: true, whole: true }],
    ["Time for a round", [["seconds", "", duration]], { axis: (value) => (value ? duration(value) : "0"), fromZero: true }],
  ];
  const shown = wanted.flatMap(([title, series, options]) => {
    const lines = series.filter(([key]) => key in curves).map(([key, name, write]) => ({ name, write, points: curves[key] }));
    if (!lines.length) return [];
    if (!charts.has(title)) charts.set(title, new Chart(title));
    charts.get(title).show(lines, scene.job?.rounds, options);
    return [title];
  });
  fill(byId("charts"), shown, () => shown.map((title) => charts.get(title).element));
}

function entry({ time, event, who, detail, server }) {
  const where = server && { joined: "", moved: "to ", left: "", refused: "at " }[event];
  const what = event === "refused" ? "was refused" : event;
  const words = who ? [what.startsWith("job ") && "Job ", make("bdi", "", who), ` ${what.replace(/^job /, "")}`] : [capital(what)];
  if (typeof where === "string" && server) words.push(` ${where}`, make("bdi", "soft", server));
  const tone = EVENTS[event] ?? (event === "warning" ? "warn" : "");
  return make("li", tone, make("span", "", ...words, detail && make("span", "soft small", detail)), time && make("time", "", clock(time)));
}

function showEntries(id, entries, none) {
  fill(byId(id), entries, () => (entries.length ? entries.map(entry) : [make("li", "soft", make("span", "", none))]));
}

export function showLogs({ log, refusals, job }) {
  showEntries("log", log.toReversed(), "Nothing has happened yet.");
  showEntries("refusals", [
    ...(job?.isolated ?? []).map((who) => ({ event: "isolated", who, detail: "Its updates were outliers, again and again." })),
    ...Object.entries(job?.declined ?? {}).map(([who, detail]) => ({ event: "declined", who, detail: capital(detail) })),
    ...(job?.notices ?? []).slice(-10).reverse().map((text) => ({ event: "warning", detail: capital(text.replace(/^Warning: /, "")) })),
    ...refusals.toReversed(),
  ], "None.");
}

export function showDevices({ devices, edges }, names) {
  const sought = byId("search").value.trim().toLowerCase(), edgeNames = new Map(edges.map((edge) => [edge.id, edge.name]));
  const troubled = [], others = [];
  names.forEach((name, index) => {
    if (!sought || name.toLowerCase().includes(sought)) (devices.doing[index] > 1 ? troubled : others).push(index);
  });
  const found = troubled.concat(others), rows = found.slice(0, LISTED).map((index) => {
    const away = devices.edge[index] === AWAY && devices.doing[index] < 2, doing = devices.doing[index];
    return [names[index], edgeNames.get(devices.edge[index]) ?? "–", away ? "Away" : DOINGS[doing], away ? "soft" : ["", "good", "warn", "bad"][doing]];
  });
  fill(byId("devices"), rows, () => rows.map(([name, edge, state, tone]) =>
    make("tr", "", make("td", "", make("bdi", "", name)), make("td", "", make("bdi", "", edge)), make("td", tone, state))));
  byId("devices-note").textContent = found.length > LISTED ? `The first ${LISTED} of ${count(found.length)}.` : found.length ? "" : "None.";
}

export function showJobs({ jobs, job }, choose) {
  byId("jobs-card").hidden = !jobs.length;
  fill(byId("jobs"), [jobs, job?.id], () => jobs.toReversed().map(({ id, state, round, rounds, description }) => {
    const progress = rounds ? `Round ${count(round)} of ${count(rounds)}: ` : "";
    const button = make("button", "", make("bdi", "", id), make("span", `pill ${STATES[state] ?? ""}`, capital(state)), make("span", "soft small", progress + description));
    button.setAttribute("aria-current", id === job?.id);
    button.addEventListener("click", () => choose(id));
    return make("li", "", button);
  }));
}

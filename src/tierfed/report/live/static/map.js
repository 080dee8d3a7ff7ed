// The map, on two canvases: what is at rest, and over it what is on its way. It draws only while something moves.

import { arrange, seatOf } from "./layout.js";
import { counted } from "./text.js";

export const AWAY = -1;
export const DOINGS = ["Present", "In this round", "Declined", "Isolated"];
const GLIDE = 900, PULSE = 1100, TURN = 2 * Math.PI;
const CROWD = 600; // Above so many devices, only some of those that change edge glide, and the rest jump.
const MOST_TRAVELLING = 150;
const still = matchMedia("(prefers-reduced-motion: reduce)");

export class FederationMap {
  constructor(ground, canvas, tip) {
    Object.assign(this, { ground, canvas, tip, dots: new Map(), hubs: new Map(), travelling: [], moved: 0, pulsed: -PULSE });
    new ResizeObserver(() => this.fit()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.fit());
    for (const kind of ["pointermove", "pointerdown"]) canvas.addEventListener(kind, (event) => this.point(event.offsetX, event.offsetY));
    canvas.addEventListener("pointerleave", (event) => { tip.hidden ||= event.pointerType === "mouse"; });
  }

  fit() {
    const { canvas } = this, style = getComputedStyle(canvas), colour = (name) => style.getPropertyValue(`--${name}`).trim();
    this.ink = Object.fromEntries(["ink", "soft", "grid", "stage", "bad", "declined"].map((name) => [name, colour(name)]));
    [this.palette, this.font] = [colour("edges").split(/,\s*/), style.fontFamily];
    [this.width, this.height] = [canvas.clientWidth, canvas.clientHeight];
    for (const layer of [this.ground, canvas]) [layer.width, layer.height] = [this.width * devicePixelRatio, this.height * devicePixelRatio];
    this.plan = null;
    if (this.scene) this.show(this.scene, this.names);
  }

  show(scene, names) {
    if (scene.job?.round > this.scene?.job?.round && performance.now() - this.pulsed > PULSE) this.pulsed = performance.now();
    this.stale ||= scene.job?.state !== this.scene?.job?.state;
    Object.assign(this, { scene, names });
    if (!this.width) return;
    const first = !this.plan, changed = this.seatHubs(scene) | this.seatDevices(scene.devices, names);
    if (changed || first) this.lay(first);
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  seatHubs({ edges, clusters, cloud }) {
    const own = edges.find((edge) => edge.id === cloud) ?? { id: "cloud", devices: 0 };
    const wanted = [{ ...own, name: "cloud" }, ...edges.filter((edge) => edge !== own)];
    this.hubs = new Map(wanted.map((edge, index) => {
      const position = edge.position ?? clusters.find((cluster) => cluster.edge === edge.id)?.centre;
      return [edge.id, Object.assign(this.hubs.get(edge.id) ?? { seats: [] }, edge, { position, index })];
    }));
    const before = this.sites;
    this.sites = JSON.stringify([wanted.map((edge) => [edge.id, edge.position, edge.devices]), clusters]);
    return before !== this.sites;
  }

  // A device keeps its seat, and the last one at an edge fills any that is given up.
  seatDevices({ edge, doing }, names) {
    const dots = new Map();
    let changed = false;
    const unseat = (dot) => {
      const last = dot.hub.seats.pop();
      if (last !== dot) [dot.hub.seats[dot.seat], last.seat] = [last, dot.seat];
      changed = true;
    };
    names.forEach((name, index) => {
      const hub = this.hubs.get(edge[index]);
      if (!hub) return;
      const key = dots.has(name) ? `${name}\n${index}` : name, dot = this.dots.get(key) ?? { name };
      if (dot.hub !== hub) {
        if (dot.hub) unseat(dot);
        dot.arrived = true;
        [dot.hub, dot.seat, changed] = [hub, hub.seats.push(dot) - 1, true];
      }
      this.stale ||= dot.doing !== doing[index];
      dot.doing = doing[index];
      dots.set(key, dot);
    });
    for (const [key, dot] of this.dots) if (!dots.has(key)) unseat(dot);
    this.dots = dots;
    return changed;
  }

  lay(atOnce) {
    const hubs = [...this.hubs.values()];
    this.plan = arrange(hubs, this.scene.clusters.map((cluster) => cluster.centre), this.width, this.height);
    const crowded = this.dots.size > CROWD;
    this.travelling = [];
    for (const hub of hubs) {
      if (crowded || hub.x === undefined) [hub.x, hub.y] = [hub.goalX, hub.goalY];
      [hub.fromX, hub.fromY] = [hub.x, hub.y];
      for (const dot of hub.seats) {
        [dot.goalX, dot.goalY] = seatOf(hub, dot.seat, this.plan.spacing);
        dot.travels = dot.arrived && !atOnce && this.travelling.length < MOST_TRAVELLING;
        if (dot.travels) this.travelling.push(dot);
        else if (crowded || dot.x === undefined) [dot.x, dot.y] = [dot.goalX, dot.goalY];
        // A newcomer comes in from outside its edge's disc.
        [dot.fromX, dot.fromY, dot.arrived] = [dot.x ?? 1.6 * dot.goalX - 0.6 * hub.goalX, dot.y ?? 1.6 * dot.goalY - 0.6 * hub.goalY, false];
      }
    }
    [this.moved, this.settled, this.stale] = [atOnce ? -GLIDE : performance.now(), crowded, true];
  }

  use(layer) {
    this.pen = layer.getContext("2d");
    this.pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    this.pen.clearRect(0, 0, this.width, this.height);
  }

  draw() {
    const now = performance.now(), hubs = [...this.hubs.values()];
    this.frame = null;
    if (!this.plan) return;
    const [glide, pulse] = still.matches ? [1, 1] : [Math.min((now - this.moved) / GLIDE, 1), (now - this.pulsed) / PULSE];
    const eased = glide * glide * (3 - 2 * glide);
    for (const one of this.settled ? this.travelling : [...hubs, ...this.dots.values()]) {
      one.x = one.fromX + (one.goalX - one.fromX) * eased;
      one.y = one.fromY + (one.goalY - one.fromY) * eased;
    }
    if (this.stale || !this.settled) this.drawGround(hubs);
    [this.stale, this.settled] = [false, this.settled || glide === 1];
    this.use(this.canvas);
    for (const dot of this.travelling) {
      this.drawDevices(dot.hub, [dot]);
      if (glide < 1 && this.travelling.length < 30) this.circle(this.colourOf(dot.hub), 1 - glide, dot.x, dot.y, 8 + 6 * glide, 1.5);
    }
    if (pulse < 1) for (const hub of hubs.slice(1)) this.drawPulse(hub, hubs[0], pulse);
    if (glide < 1 || pulse < 1) this.frame = requestAnimationFrame(() => this.draw());
  }

  drawGround(hubs) {
    this.use(this.ground);
    if (this.plan.globe) this.drawGlobe(this.plan.globe);
    for (const hub of hubs.slice(1)) this.drawLink(hub, hubs[0]);
    for (const hub of hubs) this.drawDisc(hub);
    for (const hub of hubs) this.drawDevices(hub, hub.seats.filter((dot) => !dot.travels));
    for (const { centre, edge } of this.scene.clusters) this.drawCentre(this.plan.globe.place(centre), this.hubs.get(edge) ?? hubs[0]);
    for (const hub of hubs) this.drawHub(hub);
  }

  colourOf(hub) { return hub.index ? this.palette[(hub.index - 1) % this.palette.length] : this.hubs.size > 1 ? this.ink.soft : this.palette[0]; }

  // One path, filled or, given a width, stroked.
  paint(colour, alpha, trace, width = 0) {
    const { pen } = this;
    Object.assign(pen, { fillStyle: colour, strokeStyle: colour, globalAlpha: alpha, lineWidth: width || 1 });
    pen.beginPath();
    trace(pen);
    if (width) pen.stroke(); else pen.fill();
  }

  circle(colour, alpha, x, y, radius, width) { this.paint(colour, alpha, (pen) => pen.arc(x, y, radius, 0, TURN), width); }

  line(colour, alpha, x1, y1, x2, y2, width = 1) { this.paint(colour, alpha, (pen) => { pen.moveTo(x1, y1); pen.lineTo(x2, y2); }, width); }

  write(text, x, y, colour, font, textAlign = "center") {
    const { pen } = this;
    Object.assign(pen, { font: `${font} ${this.font}`, textAlign, globalAlpha: 1, fillStyle: colour, strokeStyle: this.ink.stage, lineWidth: 4, lineJoin: "round" });
    pen.strokeText(text, x, y);
    pen.fillText(text, x, y);
  }

  drawGlobe({ parallels, meridians }) {
    const { grid, soft } = this.ink;
    for (const [y] of parallels) this.line(grid, 1, 0, y, this.width, y);
    for (const [x] of meridians) this.line(grid, 1, x, 0, x, this.height);
    for (const [y, name] of parallels) if (y > 30) this.write(name, 6, y - 4, soft, "10px", "left");
    for (const [x, name] of meridians) if (x < this.width - 44) this.write(name, x + 4, 13, soft, "10px", "left");
  }

  // A sum goes up, and a model comes down.
  drawPulse(hub, cloud, pulse) {
    const length = Math.hypot(cloud.x - hub.x, cloud.y - hub.y), open = length - hub.reach - cloud.reach;
    const along = (hub.reach + open * (1 - Math.abs(2 * pulse - 1))) / length;
    if (hub.devices && open > 0) this.circle(this.colourOf(hub), 1, hub.x + (cloud.x - hub.x) * along, hub.y + (cloud.y - hub.y) * along, 3);
  }

  drawLink(hub, cloud) {
    const colour = this.colourOf(hub);
    this.line(colour, this.plan.labelled ? 0.45 : 0.12, hub.x, hub.y, cloud.x, cloud.y, 1.5);
    if (hub.pin && Math.hypot(hub.pin[0] - hub.x, hub.pin[1] - hub.y) > hub.reach) { // It had to make room.
      this.line(colour, 0.5, hub.x, hub.y, ...hub.pin, 0.5);
      this.circle(colour, 1, ...hub.pin, 2.5);
    }
  }

  drawDisc(hub) {
    if (!hub.seats.length) return;
    this.circle(this.ink.stage, 0.8, hub.x, hub.y, hub.reach);
    this.circle(this.colourOf(hub), 0.07, hub.x, hub.y, hub.reach);
    this.circle(this.colourOf(hub), 0.25, hub.x, hub.y, hub.reach, 1);
  }

  drawDevices(hub, dots) {
    const { pen } = this, radius = Math.min(Math.max(this.plan.spacing * 0.52, 0.6), 5.5), own = this.colourOf(hub);
    [[own, this.scene.job?.state === "running" ? 0.35 : 0.8], [own, 1], [this.ink.declined, 1], [this.ink.bad, 1]].forEach(([colour, alpha], doing) => {
      if (!dots.some((dot) => dot.doing === doing)) return;
      const size = doing > 1 ? Math.max(radius, 2.5) : radius;
      Object.assign(pen, { fillStyle: colour, globalAlpha: alpha });
      for (const dot of dots) {
        if (dot.doing !== doing) continue;
        // Thousands of squares draw far faster than circles, and at this size look the same.
        if (size < 2) pen.fillRect(dot.x - size, dot.y - size, 2 * size, 2 * size);
        else this.circle(colour, alpha, dot.x, dot.y, size);
        if (doing > 1 && radius >= 2) this.circle(colour, 1, dot.x, dot.y, size + 2.5, 1.2); // Colour alone is not enough.
      }
    });
  }

  drawHub(hub) {
    const { x, y } = hub, { stage, ink, soft } = this.ink;
    if (hub.index) {
      const side = hub.core * 1.3;
      this.paint(this.colourOf(hub), 1, (pen) => pen.roundRect(x - side / 2, y - side / 2, side, side, side / 4));
      if (this.plan.labelled) for (const dy of [-2.5, 2.5]) this.line(stage, 1, x - 4, y + dy, x + 4, y + dy, 2);
    } else {
      this.circle(ink, 1, x, y, 17);
      for (const [dx, dy, radius] of [[-5.5, 2, 4], [0, -1.5, 5.5], [6, 2, 4]]) this.circle(stage, 1, x + dx, y + dy, radius);
      this.paint(stage, 1, (pen) => pen.rect(x - 5.5, y + 1, 11.5, 5));
    }
    if (!this.plan.labelled) return;
    const letters = [...hub.name];
    this.write(letters.length > 18 ? `${letters.slice(0, 17).join("")}…` : hub.name, x, y + hub.reach + 15, ink, "600 12px");
    if (hub.index || hub.devices) this.write(counted(hub.devices, "device"), x, y + hub.reach + 28, soft, "11px");
  }

  drawCentre([x, y], hub) {
    for (const [colour, width] of [[this.ink.stage, 4], [this.colourOf(hub), 2]]) {
      this.line(colour, 1, x - 5, y, x + 5, y, width);
      this.line(colour, 1, x, y - 5, x, y + 5, width);
    }
  }

  point(x, y) {
    const gap = (one) => (one.x - x) ** 2 + (one.y - y) ** 2;
    let nearest = null, least = 100;
    for (const dot of this.dots.values()) if (gap(dot) < least) [nearest, least] = [dot, gap(dot)];
    const hub = [...this.hubs.values()].find((one) => gap(one) < one.core ** 2);
    this.tip.hidden = !(hub || nearest);
    if (this.tip.hidden) return;
    this.tip.textContent = hub ? `${hub.name}\n${counted(hub.devices, "device")}` : `${nearest.name}\n${DOINGS[nearest.doing]}, at ${nearest.hub.name}`;
    const [left, up] = [x > this.width / 2, y > this.height / 2];
    Object.assign(this.tip.style, { left: left ? "auto" : `${x + 12}px`, right: left ? `${this.width - x + 12}px` : "auto" });
    Object.assign(this.tip.style, { top: up ? "auto" : `${y + 12}px`, bottom: up ? `${this.height - y + 12}px` : "auto" });
  }
}

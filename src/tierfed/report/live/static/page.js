// Signs in, asks for a scene each second while the page is in view, and shows it.

import { FederationMap } from "./map.js";
import { showCharts, showDevices, showFigures, showJob, showJobs, showLogs } from "./panels.js";
import { byId, count, counted } from "./text.js";

const FORMAT = 1, EVERY = 1000;
const map = new FederationMap(byId("ground"), byId("map"), byId("tip"));
let scene = null, roster = { version: "", names: [] }, chosen = "", timer = 0, asked = 0;

function tell(text, tone) {
  if (byId("link").textContent !== text) Object.assign(byId("link"), { textContent: text, className: `pill ${tone}` });
}

function shut(why) {
  clearTimeout(timer);
  [asked, scene] = [asked + 1, null];
  byId("gate-why").textContent = why;
  [byId("gate").hidden, byId("main").hidden, byId("sign-out").hidden] = [false, true, true];
  tell("Signed out", "");
}

function show() {
  [byId("gate").hidden, byId("main").hidden, byId("sign-out").hidden] = [true, false, !scene.session];
  const { present, enrolled } = scene.devices, { names } = roster;
  showJob(scene);
  showFigures(scene);
  showCharts(scene);
  showLogs(scene);
  showDevices(scene, names);
  // Choosing the job that is shown goes back to following the current one.
  showJobs(scene, (id) => { chosen = id === chosen ? "" : id; ask(); });
  map.show(scene, names);
  byId("map").setAttribute("aria-label", `${counted(present, "device")} at ${counted(scene.edges.length, "edge")}`);
  byId("map-note").textContent = [
    "Devices are drawn round their edge, never at their own position.",
    scene.clusters.length ? "A cross is a cluster's centre." : "",
    names.length < enrolled ? `${count(names.length)} of the ${count(enrolled)} are shown.` : "",
  ].join(" ");
}

const reason = (reply) => reply.json().then((body) => String(body.message), () => `The server answered ${reply.status}.`);

async function ask() {
  clearTimeout(timer);
  const turn = ++asked, token = sessionStorage.getItem("token");
  if (document.hidden && scene) return;
  let reply = null, body = null;
  try {
    reply = await fetch(`live/scene?${new URLSearchParams({ roster: roster.version, job: chosen })}`, {
      headers: token ? { authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(20000),
    });
    body = await (reply.ok ? reply.json() : reason(reply));
  } catch {
    reply = null;
  }
  if (turn !== asked) return;
  if ([401, 403].includes(reply?.status)) return shut(body);
  if (reply?.ok && body.format !== FORMAT) return tell("The server has changed: reload", "warn");
  if (reply?.status === 404) chosen = "";
  const ended = !reply && scene?.last;
  timer = setTimeout(ask, reply?.ok ? EVERY : ended ? 10 * EVERY : 3 * EVERY);
  byId("link").title = reply && !reply.ok ? body : "";
  if (!reply?.ok) return ended ? tell("The run has ended", "") : tell("Reconnecting", "warn");
  scene = body;
  if (scene.roster.names) roster = scene.roster;
  tell(...(scene.last ? ["The run has ended", ""] : ["Live", "good"]));
  show();
}

// A link's secret follows its #, which a browser sends nowhere. It is taken out of the address at once.
async function start() {
  const link = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
  if (link.has("token")) sessionStorage.setItem("token", link.get("token").replace(/[^\w-]/g, ""));
  if (!link.has("ticket")) return ask();
  const reply = await fetch("live/session", { method: "POST", body: link.get("ticket") }).catch(() => null);
  await ask();
  if (!scene && !reply?.ok) shut(reply ? await reason(reply) : "The cloud cannot be reached. Open the link again.");
}

byId("search").addEventListener("input", () => scene && showDevices(scene, roster.names));
byId("sign-out").addEventListener("click", async () => {
  const reply = await fetch("live/session", { method: "DELETE" }).catch(() => null);
  if (reply?.ok || reply?.status === 403) shut("This browser has signed out.");
  else tell("Could not sign out", "bad");
});
document.addEventListener("visibilitychange", () => scene && ask());
addEventListener("hashchange", start);
start();

"""The live page with 10,000 devices: what it costs the cloud, and how quickly the browser answers.

    python benchmarks/live_page.py [--devices 10000] [--edges 8] [--seconds 15] [--slowdown 1] [--picture FILE]

The cloud is the real command. Its devices are enrolled with real keys, and are not running: this script
reports their sessions, as their edges would, and moves a hundredth of them each second, so that the map never
rests. Chromium, without a GPU, signs in with a link while the script types in the search box and points at the map.
"""

import argparse
import contextlib
import gzip
import json
import os
import random
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from playwright.sync_api import sync_playwright

from tierfed.api.watching import live_link
from tierfed.deploy.members.enrolment import enrol
from tierfed.deploy.members.founding import init, registry_at
from tierfed.deploy.members.messages import BATCH, Report, Sighting
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.net.client import Client
from tierfed.protocol.credentials import CLOUD, Application, Code, Role

WATCH = """() => {
  window.seen = { frames: [], tasks: [], inputs: [] };
  let last = performance.now();
  const frame = () => {
    const now = performance.now();
    seen.frames.push(now - last);
    last = now;
    requestAnimationFrame(frame);
  };
  requestAnimationFrame(frame);
  new PerformanceObserver((list) => seen.tasks.push(...list.getEntries().map((task) => task.duration)))
    .observe({ type: "longtask" });
  // From the event's arrival until the frame after it has been drawn.
  const answered = ({ timeStamp }) =>
    requestAnimationFrame(() => setTimeout(() => seen.inputs.push(performance.now() - timeStamp)));
  for (const kind of ["keydown", "pointermove"]) addEventListener(kind, answered);
}"""


class Crowd:
    def __init__(self, folder, devices, edges):
        self._random, self._serial = random.Random(0), 0
        with Operator(folder) as operator:
            codes = operator.invite(edge=True, name="edge", count=edges)
            invitations = [
                code
                for start in range(0, devices, 10_000)
                for code in operator.invite(
                    name=f"gateway-{start // 10_000}", count=min(devices - start, 10_000)
                )
            ]
        keys = [enrol(folder / f"edge-{number}", code, Role.EDGE) for number, code in enumerate(codes)]
        self._edges = [(Client(key.cloud, CLOUD, key), self._near((50, 10), 8)) for key in keys]
        with registry_at(folder / "cloud") as (registry, store), store.write():
            invited = [one for one in registry.members(time.time()) if one["state"] == "invited"]
            for code in invitations:
                raw = (key := Ed25519PrivateKey.generate()).public_key().public_bytes_raw()
                registry.redeem(Application(Code.parse(code).secret, raw).signed(key), time.time())
        self._ids = [one["id"] for one in invited]
        self.move(devices)

    def _near(self, position, degrees):
        return tuple(part + self._random.uniform(-degrees, degrees) for part in position)

    def move(self, count):
        self._serial += 1
        moving = self._random.sample(self._ids, count)
        for number, (client, position) in enumerate(self._edges):
            terms = {"serial": self._serial, "seconds": 600, "offer": None}
            seen = [
                Sighting(id=id, position=self._near(position, 1), **terms)
                for id in moving[number :: len(self._edges)]
            ]
            for start in range(0, max(len(seen), 1), BATCH):
                told = {"position": position, "sightings": seen[start : start + BATCH], "entries": []}
                client.request("POST", "/v1/directory", Report(address="127.0.0.1:1", **told))


def scene_cost(url, cookie, cloud, crowd, moves):
    """Each is asked for after the last has gone stale, so that the cloud makes it afresh."""
    tls, roster, costs = ssl._create_unverified_context(), "", []
    headers = {"cookie": f"{cookie['name']}={cookie['value']}", "accept-encoding": "gzip"}
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    )
    for _ in range(5):
        time.sleep(3)
        crowd.move(moves)
        start, cpu = time.perf_counter(), sum(cloud.cpu_times()[:2])
        body = opener.open(urllib.request.Request(f"{url}/scene?roster={roster}", headers=headers)).read()
        costs.append((len(body), time.perf_counter() - start, sum(cloud.cpu_times()[:2]) - cpu))
        roster = json.loads(gzip.decompress(body))["roster"]["version"]
    size, wall, cpu = np.median(costs[1:], axis=0)
    print(f"a scene: {costs[0][0] / 1000:.1f} kB at first, then {size / 1000:.1f} kB")
    print(f"a fresh scene: {wall * 1000:.0f} ms to fetch, {cpu * 1000:.0f} ms of the cloud's CPU")


def use(page, crowd, moves, seconds):
    page.evaluate(WATCH)
    box, rng, until = page.locator("#map").bounding_box(), random.Random(0), time.monotonic() + seconds
    page.locator("#search").evaluate("box => box.focus({ preventScroll: true })")
    while (second := time.monotonic() + 1) < until:
        crowd.move(moves)
        while time.monotonic() < second:
            page.mouse.move(box["x"] + rng.random() * box["width"], box["y"] + rng.random() * box["height"])
            for key in (rng.choice("0123456789"), "Backspace"):
                page.keyboard.press(key)
                page.wait_for_timeout(60)
    seen = page.evaluate("seen")
    for name, title in (("frames", "between frames"), ("inputs", "from an input to its frame")):
        middle, high, worst = np.percentile(seen[name], [50, 99, 100])
        print(f"{title}: median {middle:.0f} ms, 99th percentile {high:.0f} ms, worst {worst:.0f} ms")
    print(f"tasks over 50 ms: {len(seen['tasks'])}, the longest {max(seen['tasks'], default=0):.0f} ms")


def chromium(stack, profile):
    """Started here, and not by Playwright, so that it runs at this script's priority."""
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", offline]
    command = [shutil.which("chromium"), *flags, "--remote-debugging-port=0", f"--user-data-dir={profile}"]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(process.terminate)
    address = next(line.split()[-1] for line in process.stderr if "DevTools listening" in line)
    return stack.enter_context(sync_playwright()).chromium.connect_over_cdp(address)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("devices", 10_000), ("edges", 8), ("seconds", 15), ("slowdown", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--picture")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        init(
            folder := Path(
                stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "federation"
            )
        )
        command = [sys.executable, "-m", "tierfed", "cloud", "--port", "0", "--federation", os.fspath(folder)]
        cloud = stack.enter_context(psutil.Popen(command, stdout=subprocess.PIPE))
        stack.callback(cloud.kill)
        cloud.stdout.readline()
        crowd, moves = Crowd(folder, options.devices, options.edges), options.devices // 100
        browser = chromium(stack, folder / "profile")
        page = browser.new_page(ignore_https_errors=True, viewport={"width": 1360, "height": 1000})
        page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": options.slowdown})
        link, start = live_link(folder)["link"], time.perf_counter()
        page.goto(link)
        page.get_by_text(f"{options.devices:,} of {options.devices:,}", exact=True).wait_for()
        print(
            f"{options.devices:,} devices shown {time.perf_counter() - start:.2f} s after the link is opened"
        )
        use(page, crowd, moves, options.seconds)
        if options.picture:
            page.screenshot(path=options.picture)
        (cookie,), url = page.context.cookies(), page.url
        page.close()
        scene_cost(url, cookie, cloud, crowd, moves)


if __name__ == "__main__":
    main()

"""The time from publishing a reading to receiving its prediction, through a real mosquitto on loopback.

    python benchmarks/prediction.py

Three devices train a model over a real federation, which is then stopped. Each message has 12 sensors' readings,
which the collector also stores. The model is the default one, on three summaries of each over a second.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from datetime import datetime
from pathlib import Path

import numpy as np
from collector import Publisher, broker, collector, counts, running
from paho.mqtt import client as mqtt

import tierfed

TIERFED = [sys.executable, "-m", "tierfed"]
WINDOWS = ["--topics", "press", "--every", 1, "--summaries", "mean,std,max"]
RNG = np.random.default_rng(0)


def message(moment):
    values = RNG.normal(size=12).round(3).tolist()
    return b"press", json.dumps(
        {"time": moment} | {f"s{n}": value for n, value in enumerate(values)}
    ).encode()


def train(folder, port):
    stores = [folder / f"site{site}.db" for site in range(3)]
    with contextlib.ExitStack() as stack:
        for store in stores:
            stack.enter_context(collector(store, port, *WINDOWS))
        Publisher(port).send(message(time.time() - 200 + n / 10) for n in range(1000))
        while any(counts(store)["stored"] < 12_000 for store in stores):
            time.sleep(0.1)
    with contextlib.ExitStack() as stack:
        quiet = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        subprocess.run([*TIERFED, "init"], check=True, **quiet)
        stack.enter_context(running([*TIERFED, "cloud", "--port", 0], **quiet)).stdout.readline()
        codes = subprocess.run([*TIERFED, "invite", "--count", "3"], check=True, **quiet).stdout.split()
        for code, store in zip(codes, stores, strict=True):
            stack.enter_context(running([*TIERFED, "device", code, store, "--home", store.stem], **quiet))
        options = {
            "task": "anomaly",
            "devices": 3,
            "rounds": 2,
            "versions": 1,
            "on_event": lambda event: None,
        }
        tierfed.Federation(folder / "federation").retrain(stores[0], out=folder / "presses", **options)


def measure(folder, port, rate, seconds):
    received, listener, ready = [], mqtt.Client(mqtt.CallbackAPIVersion.VERSION2), threading.Event()
    listener.on_message = lambda client, userdata, heard: received.append((time.time(), heard.payload))
    listener.on_subscribe = lambda *_: ready.set()
    listener.connect("127.0.0.1", port)
    listener.subscribe("tierfed/prediction")
    listener.loop_start()
    ready.wait()
    with collector(folder / "site0.db", port, *WINDOWS, "--predict", folder / "site0"):
        publisher = Publisher(port)
        while not received:  # Until the model is loaded.
            publisher.send([message(time.time())])
            time.sleep(0.1)
        time.sleep(0.5)
        received.clear()
        began, total = time.time(), int(rate * seconds)
        for number in range(total):
            time.sleep(max(began + number / rate - time.time(), 0))
            publisher.send([message(time.time())])
        time.sleep(1)
    listener.disconnect()
    delays = [
        1000 * (at - datetime.fromisoformat(json.loads(text)["time"]).timestamp()) for at, text in received
    ]
    figures = dict(
        zip(("p50_ms", "p99_ms", "max_ms"), np.percentile(delays, [50, 99, 100]).round(1), strict=True)
    )
    return {"messages_a_second": rate, "sent": total, "predicted": len(delays), **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rates", type=int, nargs="+", default=[100, 833], help="messages a second")
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--nodelay", action="store_true", help="set mosquitto's set_tcp_nodelay")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TIERFED_HOME"] = scratch
        with broker(Path(scratch), f"set_tcp_nodelay {str(asked.nodelay).lower()}") as port:
            train(Path(scratch), port)
            for rate in asked.rates:
                print(json.dumps(measure(Path(scratch), port, rate, asked.seconds)), flush=True)

"""Whether `tierfed collect` holds a rate in flat memory, with a real mosquitto on loopback.

    python benchmarks/collector.py --seconds 300                 # 10,000 messages a second, one reading each
    python benchmarks/collector.py --seconds 300 --batch 10      # ten readings in a message
    python benchmarks/collector.py --seconds 10 --rate 60000     # too many, so it shows the top rate

Messages have QoS 1, and every commit is flushed to disk. The store is small, so that old readings are folded
into rows for most of a long run.
"""

import argparse
import contextlib
import getpass
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

SENSORS = 100


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen([*map(str, command)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def broker(folder, *more):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines = [f"user {getpass.getuser()}", f"listener {port} 127.0.0.1", "allow_anonymous true"]
    (folder / "mosquitto.conf").write_text("\n".join([*lines, "max_queued_messages 0", *more]))
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    with running([program, "-c", folder / "mosquitto.conf"], stderr=subprocess.DEVNULL):
        yield port


@contextlib.contextmanager
def collector(store, port, *options):
    command = [
        sys.executable,
        "-m",
        "tierfed",
        "collect",
        "--store",
        store,
        "--mqtt",
        f"mqtt://127.0.0.1:{port}",
    ]
    with running([*command, *options], stderr=subprocess.PIPE, text=True) as process:
        assert any("Collecting from" in line for line in process.stderr)
        yield psutil.Process(process.pid)


class Publisher:
    """Writes MQTT's packets itself, since a client library would cost more CPU than the collector does."""

    def __init__(self, port):
        self._socket, self._number = socket.create_connection(("127.0.0.1", port)), 0
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(b"\x10\x0c\x00\x04MQTT\x04\x02\x00\x00\x00\x00")
        threading.Thread(target=self._drain, daemon=True).start()

    def _drain(self):
        with contextlib.suppress(OSError):
            while self._socket.recv(2**16):
                time.sleep(0.01)

    def send(self, messages):
        packets = []
        for topic, payload in messages:
            self._number = self._number % 65_535 + 1
            size = 4 + len(topic) + len(payload)
            length = [size] if size < 128 else [size % 128 + 128, size // 128]
            packets += [bytes([0x32, *length, 0, len(topic)]), topic, self._number.to_bytes(2), payload]
        self._socket.sendall(b"".join(packets))


def counts(store):
    with contextlib.closing(sqlite3.connect(store)) as db:
        return {"stored": 0} | dict(db.execute("SELECT name, count FROM counts"))


def measure(folder, rate, seconds, batch):
    store, windows = folder / "readings.db", ["--every", 1, "--summaries", "mean,std,max", "--max-size", 16]
    topics = [b"plant/s%d" % sensor for sensor in range(SENSORS // batch)]
    keys = b", ".join(b'"v%d": %%.3f' % key for key in range(batch)) if batch > 1 else b'"value": %.3f'
    payload = b'{"time": %d, ' + keys + b"}"
    with broker(folder) as port, collector(store, port, "--topics", "plant/+", *windows) as process:
        publisher, first, began = Publisher(port), time.time_ns() // 1000, time.monotonic()
        total, sent, memory, behind, cpu = (
            int(rate * seconds) // batch,
            0,
            [],
            0,
            sum(process.cpu_times()[:2]),
        )
        while sent < total:
            due = min(int((time.monotonic() - began) * rate / batch), total)
            publisher.send(
                (
                    topics[n % len(topics)],
                    payload % (first + n * batch * 10**6 // rate, *[n % 997 / 7] * batch),
                )
                for n in range(sent, due)
            )
            sent = due
            if time.monotonic() - began > len(memory):
                memory.append(round(process.memory_info().rss / 2**20, 1))
                behind = max(behind, sent * batch - counts(store)["stored"])
            time.sleep(0.01)
        while counts(store)["stored"] < total * batch and time.monotonic() - began < 10 * seconds:
            time.sleep(0.05)
        took, found = time.monotonic() - began, counts(store)
        return {
            "sent": total * batch,
            **found,
            "readings_a_second": round(found["stored"] / took),
            "most_seconds_behind": round(behind / rate, 2),
            "cores": round((sum(process.cpu_times()[:2]) - cpu) / took, 2),
            "memory_mib_by_tenths": memory[len(memory) // 10 :: max(len(memory) // 10, 1)],
            "store_mib": round(store.stat().st_size / 2**20, 1),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rate", type=int, default=10_000, help="readings a second")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--batch", type=int, default=1, choices=range(1, SENSORS + 1), metavar="N")
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(Path(scratch), **vars(parser.parse_args()))))

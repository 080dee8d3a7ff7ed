"""What the page shows of a run that this process trains. Training tells it, and the page's threads ask it."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from tierfed.core.errors import TierfedError
from tierfed.core.events import Event, Notice, RoundEnded, Serving, Simulating, Started
from tierfed.core.runs import RunFolder
from tierfed.deploy.members.operator import Operator
from tierfed.protocol import scene
from tierfed.protocol.scene import AWAY, LOGGED, Curves, Doing, Scene
from tierfed.report.live.loopback import Source, asking

_GAP, _THRIFT = 0.25, 50  # Between looks: a quarter of a second, and fifty times what the last one took.
_FAREWELL = 2.5  # Seconds that an ended run waits for an open page to fetch the last scene.


class RunView:
    def __init__(self, folder: RunFolder | None) -> None:
        self._folder, self._lock, self._stack = folder, threading.Lock(), contextlib.ExitStack()
        self._job: dict[str, Any] = {"id": "", "state": "running", "why": "the data to be read", "round": 0}
        self._job |= {"rounds": None, "description": "", "declined": {}, "isolated": [], "notices": []}
        self._seen, self._curves = scene.blank(), Curves()
        self._log: deque[dict[str, Any]] = deque(maxlen=LOGGED)
        self._look: Callable[[], Scene] | None = None
        self._cloud: Source | None = None
        self._next_look, self._asked, self._ended = 0.0, -math.inf, False
        self._farewell = threading.Event()

    def listen(self, event: Event) -> None:
        with self._lock:
            match event:
                case Serving(federation):
                    self._cloud = asking(self._stack.enter_context(Operator(federation)))
                    self._job["why"] = "the devices to start"
                case Simulating(look):
                    self._look = look
                    self._glance()
                case Started(description, rounds, done):
                    self._job |= {"description": description, "rounds": rounds, "round": done, "why": None}
                    self._note("started", "", description)
                    for record in self._folder.history(done) if self._folder else ():
                        self._curves.add(record["round"], scene.figures(record))
                # Notices from before the start are about the data, and may count a device's rows.
                case Notice(text) if self._job["rounds"] and not self._cloud:
                    self._job["notices"] = [*self._job["notices"], text][-LOGGED:]
                case RoundEnded(record) if record["round"] > self._curves.round:
                    self._curves.add(record["round"], scene.figures(record))
                    self._job["round"] = record["round"]
                    if time.monotonic() >= self._next_look or record["round"] == self._job["rounds"]:
                        self._glance()
        if self._cloud and isinstance(event, RoundEnded) and event.record["round"] == self._job["rounds"]:
            self._ask_cloud()  # It is stopped when the run ends, perhaps before anyone has looked.

    def _note(self, event: str, who: str, detail: str = "", server: str = "") -> None:
        self._log.append(
            {"time": time.time(), "event": event, "who": who, "detail": detail, "server": server}
        )

    def _glance(self) -> None:
        if self._look is None:
            return
        start, before = time.monotonic(), self._seen["devices"]["edge"]
        self._seen |= self._look()
        pairs = zip(self._seen["roster"]["names"], before, self._seen["devices"]["edge"], strict=False)
        for name, old, new in islice((one for one in pairs if one[1] != one[2]), LOGGED):
            event = "joined" if old == AWAY else "left" if new == AWAY else "moved"
            self._note(event, name, server=self._seen["edges"][old if new == AWAY else new]["name"])
        self._next_look = time.monotonic() + max(_GAP, _THRIFT * (time.monotonic() - start))

    def _ask_cloud(self) -> None:
        if cloud := self._cloud:
            with contextlib.suppress(
                TierfedError, OSError
            ):  # It is being restarted, so the last scene stands.
                seen = cloud(None)
                with self._lock:
                    self._seen = self._seen if self._ended else seen | {"jobs": []}

    def end(self, summary: dict[str, Any] | None) -> None:
        """There is no `summary` if the run did not finish. Its error may quote the data, so it is not shown."""
        with self._lock:
            self._look = self._cloud = None  # The page outlives the run, and must not keep its data alive.
            self._stack.close()
            self._job |= {"state": "failed", "why": "It failed or was stopped: see its output."}
            if summary:
                self._job |= {"state": "done", "why": None}
                self._job["scores"] = scene.figures({"metrics": summary["metrics"]})
                sent = ("bytes_up", "bytes_down", "edge_bytes_up", "edge_bytes_down")
                if links := self._seen["traffic"]:
                    self._seen["traffic"] = dict(zip(links, map(summary["cost"].get, sent), strict=True))
                if self._seen["privacy"] and summary["privacy"]:
                    self._seen["privacy"] = self._seen["privacy"] | {"spent": summary["privacy"]["epsilon"]}
            devices, self._ended = self._seen["devices"], True
            resting = [Doing.IDLE if doing == Doing.WORKING else doing for doing in devices["doing"]]
            self._seen["devices"] = devices | {"doing": resting}
        if time.monotonic() - self._asked < _FAREWELL:
            self._farewell.wait(_FAREWELL)

    def scene(self, job: str | None = None) -> Scene:
        self._asked = time.monotonic()
        self._ask_cloud()
        with self._lock:
            seen, own = self._seen, {"state", "why", "round"} if self._ended else set()
            shown = self._job | {k: v for k, v in (seen["job"] or {}).items() if k not in own}
            found = seen | {"job": shown, "curves": self._curves.drawn(), "last": self._ended}
            if self._ended:  # The reply has yet to be sent, and this process may be about to exit.
                threading.Timer(0.2, self._farewell.set).start()
            return found if seen["cloud"] is not None else found | {"log": list(self._log)}

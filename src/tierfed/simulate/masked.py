"""Masked sums in one process. Every device and edge runs the real protocol, each with its own keys."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.sums import Partial, Traffic
from tierfed.privacy.cores import cores
from tierfed.privacy.fixed_point import OutOfRange
from tierfed.privacy.masks import Device, Roster, Server, Stage
from tierfed.privacy.masks.messages import Addressed, Advert, Inbox, Upload
from tierfed.privacy.wire import TooFew
from tierfed.simulate.parties import Parties, Tap, claim

_THREADED_LENGTH = 50_000  # Below this, threads would mostly wait for the interpreter's lock.


class MaskedAggregator:
    """An `Aggregator` whose edges see only each group's sum.

    A member that never adds drops out after sharing its keys. `drops(device, stage)` can make it fall
    silent at any other stage; one that does so after its upload is still in the sum.
    """

    def __init__(
        self,
        traffic: Traffic,
        *,
        min_group: int = 3,
        tap: Tap | None = None,
        drops: Callable[[int, Stage], bool] = lambda device, stage: False,
    ) -> None:
        self._parties, self._drops = Parties(traffic, min_group, tap), drops

    def open(self, groups: Sequence[Ids], length: int, *, statistics: bool = False) -> "MaskedCollector":
        return MaskedCollector(self._parties, self._drops, groups, length, statistics)


class MaskedCollector:
    def __init__(
        self,
        parties: Parties,
        drops: Callable[[int, Stage], bool],
        groups: Sequence[Ids],
        length: int,
        statistics: bool,
    ) -> None:
        self._parties, self._drops = parties, drops
        self._threaded = length >= _THREADED_LENGTH
        self._edge = threading.Lock()  # Devices work side by side, but servers take one message at a time.
        self._waiting = parties.enrol(groups)
        self._devices: dict[int, Device] = {}
        self._servers: dict[int, Server] = {}
        for place, group in enumerate(groups):
            if len(group) >= parties.min_group:
                with suppress(TooFew):
                    self._servers[place] = self._share_keys(group, length, statistics)

    def add(self, devices: Ids, vectors: Floats, weights: Floats) -> Ids:
        def withholds(device: int, place: int, vector: Floats, weight: float) -> bool:
            def upload(device: int, inbox: Inbox) -> Upload:
                return self._devices[device].upload(inbox, vector, weight)

            try:
                if place in self._servers:
                    self._turn(self._servers[place], device, upload)
            except OutOfRange:
                return True
            return False

        places = claim(self._waiting, devices, vectors, weights)
        rows = devices.tolist(), places, vectors, weights.tolist()
        withheld = _map(withholds, *rows, threaded=self._threaded)
        return np.array(devices[np.array(withheld, bool)])

    def close(self) -> list[Partial]:
        self._waiting.clear()
        partials = []
        for place in list(self._servers):
            server = self._servers.pop(place)
            with suppress(TooFew):
                server.advance()
                self._exchange(server, lambda device, survivors: self._devices[device].confirm(survivors))
                self._exchange(server, lambda device, quorum: self._devices[device].reveal(quorum))
                partials.append(server.result())
        self._devices.clear()
        return partials

    def _share_keys(self, group: Ids, length: int, statistics: bool) -> Server:
        parties = self._parties
        server = Server.open(
            os.urandom(16),
            group.tolist(),
            parties.enrolled,
            length=length,
            min_group=parties.min_group,
            statistics=statistics,
        )
        self._exchange(server, self._join)
        self._exchange(server, lambda device, peers: self._devices[device].share(peers, parties.enrolled))
        return server

    def _join(self, device: int, roster: Roster) -> Advert:
        identity, policy = self._parties.identities[device], self._parties.min_group
        # Sum ids are random here, so no record of earlier ones is kept.
        self._devices[device] = Device.join(roster, device, identity, joined=set(), min_group=policy)
        return self._devices[device].advert

    def _exchange(self, server: Server, answer: Callable[[int, Any], Addressed]) -> None:
        """Run one whole stage."""
        threaded = server.stage == Stage.SHARES  # Checking signatures releases the interpreter's lock.
        _map(lambda device: self._turn(server, device, answer), server.awaited, threaded=threaded)
        server.advance()

    def _turn(self, server: Server, device: int, answer: Callable[[int, Any], Addressed]) -> None:
        """Carry the server's request to a device, and its reply back."""
        with self._edge:
            if device not in server.awaited or self._drops(device, server.stage):
                return
            request = server.request(device)
            self._parties.traffic.device_down += request.size
        start = time.thread_time()
        reply = answer(device, request)
        seconds = time.thread_time() - start
        with self._edge:
            self._parties.traffic.device_seconds += seconds
            self._parties.upstream(device, reply)
            server.receive(reply)


def _map(function: Callable[..., Any], *columns: Iterable[Any], threaded: bool) -> list[Any]:
    with ThreadPoolExecutor(cores()) as pool:
        return list((pool.map if threaded else map)(function, *columns))

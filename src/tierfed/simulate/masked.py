"""Masked sums in one process. Every device and edge runs the real protocol, each with its own keys."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.sums import Partial, Traffic
from tierfed.privacy.fixed_point import OutOfRange
from tierfed.privacy.masks import Device, Server, Stage
from tierfed.privacy.masks.messages import Addressed
from tierfed.privacy.paillier.cipher import cores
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
        self._threads = cores() if length >= _THREADED_LENGTH else 1
        self._waiting = parties.enrol(groups)
        self._devices: dict[int, Device] = {}
        self._servers: dict[int, Server] = {}
        for place, group in enumerate(groups):
            if len(group) >= parties.min_group:
                with suppress(TooFew):
                    self._servers[place] = self._share_keys(group, length, statistics)

    def add(self, devices: Ids, vectors: Floats, weights: Floats) -> Ids:
        rows = zip(devices.tolist(), claim(self._waiting, devices), vectors, weights.tolist(), strict=True)
        jobs = [
            (device, server, vector, weight)
            for device, place, vector, weight in rows
            if (server := self._servers.get(place)) and self._answers(server, device)
        ]

        def mask(device: int, inbox: Any, vector: Floats, weight: float) -> Addressed | None:
            try:
                return self._devices[device].upload(inbox, vector, weight)
            except OutOfRange:
                return None

        withheld = []
        with ThreadPoolExecutor(self._threads) as pool:
            for start in range(0, len(jobs), self._threads):  # Only so many uploads exist at once.
                ids, servers, values, counts = zip(*jobs[start : start + self._threads], strict=True)
                inboxes = list(map(self._request, servers, ids))
                with self._parties.computing():
                    uploads = list((pool.map if len(ids) > 1 else map)(mask, ids, inboxes, values, counts))
                for device, server, upload in zip(ids, servers, uploads, strict=True):
                    if upload is None:
                        withheld.append(device)
                    else:
                        self._send(server, upload)
        return np.array(withheld, np.int64)

    def close(self) -> list[Partial]:
        self._waiting.clear()
        partials = []
        for place in list(self._servers):
            server = self._servers.pop(place)
            with suppress(TooFew):
                server.advance()
                self._exchange(server, Device.confirm)
                self._exchange(server, Device.reveal)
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
        for device in server.awaited:
            if self._answers(server, device):
                parties.downstream(server.roster)
                with parties.computing():
                    self._devices[device] = Device.join(
                        server.roster, device, parties.identities[device], min_group=parties.min_group
                    )
                self._send(server, self._devices[device].advert)
        server.advance()
        self._exchange(server, lambda device, peers: device.share(peers, parties.enrolled))
        return server

    def _exchange(self, server: Server, answer: Callable[[Device, Any], Addressed]) -> None:
        """Run one whole stage."""
        for device in server.awaited:
            if self._answers(server, device):
                request = self._request(server, device)
                with self._parties.computing():
                    reply = answer(self._devices[device], request)
                self._send(server, reply)
        server.advance()

    def _answers(self, server: Server, device: int) -> bool:
        return device in server.awaited and not self._drops(device, server.stage)

    def _request(self, server: Server, device: int) -> Addressed:
        request = server.request(device)
        self._parties.downstream(request)
        return request

    def _send(self, server: Server, message: Addressed) -> None:
        self._parties.upstream(message.device, message)
        server.receive(message)

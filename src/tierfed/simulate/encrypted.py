"""Paillier sums in one process. Every device really encrypts, and the cloud decrypts one total."""

import os
import time
from collections.abc import Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tierfed.core.arrays import Floats, Ids
from tierfed.core.sums import Partial, Traffic
from tierfed.privacy import paillier
from tierfed.privacy.fixed_point import OutOfRange
from tierfed.privacy.wire import TooFew
from tierfed.simulate.parties import Parties, Tap, claim


class PaillierAggregator:
    """An `Aggregator` whose edges see only ciphertexts. One key serves all of its sums."""

    def __init__(
        self,
        traffic: Traffic,
        *,
        min_group: int = 3,
        key_bits: int = paillier.DEFAULT_BITS,
        tap: Tap | None = None,
    ) -> None:
        self._parties = Parties(traffic, min_group, tap)
        self._key = paillier.PrivateKey.generate(key_bits)
        root = Ed25519PrivateKey.generate()
        self._root = root.public_key()
        self._certificate = paillier.Certificate.issue(self._key.public, root).to_bytes()

    def open(self, groups: Sequence[Ids], length: int, *, statistics: bool = False) -> "PaillierCollector":
        members, min_group = max(1, sum(map(len, groups))), self._parties.min_group
        terms = paillier.Terms(os.urandom(16), self._certificate, members, min_group, length, statistics)
        return PaillierCollector(self._parties, self._key, self._root, terms, groups)


class PaillierCollector:
    def __init__(
        self,
        parties: Parties,
        key: paillier.PrivateKey,
        root: Ed25519PublicKey,
        terms: paillier.Terms,
        groups: Sequence[Ids],
    ) -> None:
        self._parties, self._key, self._root, self._terms = parties, key, root, terms
        self._waiting = parties.enrol(groups)
        self._edges = [paillier.Edge(terms, group.tolist(), parties.enrolled) for group in groups]
        parties.traffic.edge_down += len(groups) * terms.size
        parties.traffic.device_down += len(self._waiting) * terms.size

    def add(self, devices: Ids, vectors: Floats, weights: Floats) -> Ids:
        parties, withheld = self._parties, []
        places = claim(self._waiting, devices, vectors, weights)
        for device, place, vector, weight in zip(
            devices.tolist(), places, vectors, weights.tolist(), strict=True
        ):
            identity, start = parties.identities[device], _processor_time()
            try:
                upload = paillier.encrypt_upload(
                    self._terms,
                    device,
                    identity,
                    vector,
                    weight,
                    root=self._root,
                    min_group=parties.min_group,
                )
            except OutOfRange:
                withheld.append(device)
                continue
            parties.traffic.device_seconds += _processor_time() - start
            parties.upstream(device, upload)
            self._edges[place].receive(upload)
        return np.array(withheld, np.int64)

    def close(self) -> list[Partial]:
        self._waiting.clear()
        try:
            return [paillier.open_total(self._key, self._terms, self._edge_sums())]
        except TooFew:
            return []

    def _edge_sums(self) -> Iterator[paillier.EdgeSum]:
        while self._edges:
            try:
                part = self._edges.pop().close()
            except TooFew:
                continue
            self._parties.traffic.edge_up += part.size
            yield part


def _processor_time() -> float:
    """This thread's, and that of the processes which help it with a long vector."""
    times = os.times()
    return time.thread_time() + times.children_user + times.children_system

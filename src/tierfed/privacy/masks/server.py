"""The server's side of one masked sum. It relays sealed boxes, adds uploads and removes the masks."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Self

import numpy as np

from tierfed.core.sums import Partial
from tierfed.privacy.fixed_point import Words
from tierfed.privacy.masks import shamir
from tierfed.privacy.masks.messages import (
    Addressed,
    Advert,
    Confirm,
    Inbox,
    Peers,
    Quorum,
    Reveal,
    Roster,
    Shares,
    Survivors,
    Tagged,
    Upload,
    masking_key,
    sealing_key,
    verify_keys,
)
from tierfed.privacy.masks.primitives import (
    FINGERPRINT_SIZE,
    KEY_SIZE,
    WORD,
    KeyPair,
    apply_masks,
    fingerprint,
)
from tierfed.privacy.wire import (
    Enrolled,
    Members,
    Message,
    Parcels,
    Refused,
    Repeated,
    TooFew,
    owners,
    require,
)


class Stage(IntEnum):
    """What the server is waiting for."""

    ADVERT = 0
    SHARES = 1
    UPLOAD = 2
    CONFIRM = 3
    REVEAL = 4
    DONE = 5
    FAILED = 6


_STAGES: dict[type[Message], Stage] = {
    Advert: Stage.ADVERT,
    Shares: Stage.SHARES,
    Upload: Stage.UPLOAD,
    Confirm: Stage.CONFIRM,
    Reveal: Stage.REVEAL,
}


@dataclass(frozen=True)
class _Saved(Message, kind=12):
    roster: bytes
    secret: bytes = field(repr=False)
    stage: int
    accepted: Parcels


class Server:
    """In each of five stages: send each device its `request`, `receive` the replies, and `advance`.

    The driver decides when to stop waiting. A message that is `Refused` changes nothing. A server that must
    outlive a crash stores `save()` before it acknowledges a message or sends a new stage's request. That
    state is small, because it leaves out the running sum: uploads are stored apart and given to `readd`.
    """

    def __init__(self, roster: Roster, secret: bytes, enrolled: Enrolled) -> None:
        """Use `open` or `restore`."""
        self.roster, self.stage = roster, Stage.ADVERT
        self._key, self._enrolled = KeyPair(secret), enrolled
        self._channels: dict[int, bytes] = {}
        self._adverts: dict[int, Advert] = {}
        self._shares: dict[int, Shares] = {}
        self._uploads: dict[int, Upload] = {}  # Without their words.
        self._confirms: dict[int, Confirm] = {}
        self._reveals: dict[int, Reveal] = {}
        self.accepted = (self._adverts, self._shares, self._uploads, self._confirms, self._reveals)
        self._total: Words | None = None
        self._added: set[int] = set()

    @classmethod
    def open(
        cls,
        sum_id: bytes,
        members: Iterable[int],
        enrolled: Enrolled,
        *,
        length: int,
        min_group: int = 3,
        statistics: bool = False,
        secret: bytes | None = None,
    ) -> Self:
        """Start one group's sum. `sum_id` names the job, the round and what is summed in it.

        Servers that are opened with one fresh `secret` serve one sum, if they `record` the same messages.
        """
        key = KeyPair(secret or os.urandom(KEY_SIZE))
        roster = Roster(sum_id, tuple(sorted(members)), min_group, length, statistics, key.public)
        return cls(roster, key.secret, enrolled)

    @property
    def secret(self) -> bytes:
        return self._key.secret

    @property
    def awaited(self) -> Members:
        """The devices that may still answer in this stage."""
        if self.stage >= Stage.DONE:
            return ()
        return tuple(device for device in self.invited if device not in self.accepted[self.stage])

    @property
    def has_quorum(self) -> bool:
        """Whether `advance` would succeed now."""
        return self.stage < Stage.DONE and len(self.accepted[self.stage]) >= self.roster.threshold

    def receive(self, message: Message) -> None:
        """Accept a device's message, or raise `Refused`."""
        checked = self.check(message)
        if isinstance(message, Upload):
            self._add(message)
        self.record(checked)

    def check(self, message: Message) -> Addressed:
        """What to `record` of a message that may be accepted. It changes nothing."""
        stage = _STAGES.get(type(message))
        if stage is None or not isinstance(message, Addressed):
            raise Refused(f"Devices send no {type(message).__name__} message.")
        require(message.sum_id == self.roster.sum_id, "The message is for another sum.")
        device, name = message.device, type(message).__name__
        if isinstance(message, Advert):
            verify_keys(self.roster, self._enrolled, device, message.keys)
        elif isinstance(message, Tagged):
            require(device in self._adverts, f"Device {device} has sent no keys for this sum.")
            message.authenticate(self._channel(device))
        if device in self.accepted[stage]:
            if self.accepted[stage][device] == _stripped(message):
                raise Repeated(f"This {name} message has been accepted.")
            raise Refused(f"Device {device} has already sent another {name} message.")
        require(
            stage == self.stage, f"The {name} message is too {'late' if stage < self.stage else 'early'}."
        )
        require(device in self.invited, f"Device {device} dropped out at an earlier stage.")
        self._check(message)
        return _stripped(message)

    def advance(self) -> None:
        """End this stage for good; whoever has not answered has dropped out. Raises `TooFew`."""
        if self.stage >= Stage.DONE:
            raise RuntimeError("The sum has ended.")
        if not self.has_quorum:
            answers, self.stage, self._total = len(self.accepted[self.stage]), Stage.FAILED, None
            raise TooFew(
                f"Only {answers} of {len(self.roster.members)} devices remain, and a masked sum over them "
                f"needs {self.roster.threshold}."
            )
        self.stage = Stage(self.stage + 1)

    def request(self, device: int) -> Roster | Tagged:
        """What `device` must answer in this stage."""
        require(self.stage < Stage.DONE, "The sum has ended.")
        senders = self.invited
        require(device in senders, f"Device {device} is not, or no longer, in this sum.")
        address = self.roster.sum_id, device
        request: Tagged
        match self.stage:
            case Stage.ADVERT:
                return self.roster
            case Stage.SHARES:
                request = Peers(*address, tuple((peer, self._adverts[peer].keys) for peer in senders))
            case Stage.UPLOAD:
                place = sorted(self._adverts).index(device)
                request = Inbox(*address, tuple((p, self._shares[p].boxes[place][1]) for p in senders))
            case Stage.CONFIRM:
                request = Survivors(*address, senders)
            case _:
                place = sorted(self._uploads).index(device)
                request = Quorum(*address, tuple((p, self._confirms[p].boxes[place][1]) for p in senders))
        return request.tagged(self._channel(device))

    def result(self) -> Partial:
        """The sum over the survivors, which uses up the running sum. Raises `ImplausibleSum`."""
        if self.stage != Stage.DONE or self._total is None or self.missing:
            raise RuntimeError("The sum is not finished, or some of its uploads have not been added again.")
        survivors = sorted(self._uploads)
        reveals = list(self._reveals.values())[: self.roster.threshold]
        weights = shamir.lagrange_weights([self.roster.places[reveal.device] for reveal in reveals])

        def rebuild(columns: Iterable[Parcels]) -> dict[int, bytes]:
            rows = zip(*columns, strict=True)
            return {row[0][0]: shamir.combine([share for _, share in row], weights) for row in rows}

        plus: list[bytes] = []
        minus = list(rebuild(reveal.seeds for reveal in reveals).values())
        for dropped, secret in rebuild(reveal.keys for reveal in reveals).items():
            masker = KeyPair(secret)
            for survivor in survivors:
                key = masker.agree(masking_key(self._adverts[survivor].keys), self.roster.context)
                (minus if dropped > survivor else plus).append(key)
        words, self._total, self._added = self._total, None, set()
        apply_masks(words, plus=plus, minus=minus)
        total, weight = self.roster.encoding.decode(words, terms=len(survivors))
        return Partial(total, float(weight), np.array(survivors, np.int64))

    def save(self) -> bytes:
        messages = [stage[device].to_bytes() for stage in self.accepted for device in sorted(stage)]
        return _Saved(
            self.roster.to_bytes(), self._key.secret, int(self.stage), tuple(enumerate(messages))
        ).to_bytes()

    @classmethod
    def restore(cls, state: bytes, enrolled: Enrolled) -> Self:
        saved = _Saved.from_bytes(state)
        server = cls(Roster.from_bytes(saved.roster), saved.secret, enrolled)
        server.stage = Stage(saved.stage)
        for _, data in saved.accepted:
            server.record(Addressed.from_bytes(data))
        return server

    @property
    def missing(self) -> Members:
        """The devices whose accepted uploads are not in the running sum, as after `restore`."""
        return tuple(sorted(self._uploads.keys() - self._added))

    def readd(self, upload: Upload) -> None:
        """Put a stored upload back into the running sum."""
        accepted = upload.device in self.missing and self._uploads[upload.device] == _stripped(upload)
        require(accepted, "This upload was never accepted, or is already in the sum.")
        upload.authenticate(self._channel(upload.device))
        self._add(upload)

    @property
    def invited(self) -> Members:
        return tuple(sorted(self.accepted[self.stage - 1])) if self.stage else self.roster.members

    def _channel(self, device: int) -> bytes:
        if device not in self._channels:
            public = sealing_key(self._adverts[device].keys)
            self._channels[device] = self._key.agree(public, self.roster.context)
        return self._channels[device]

    def _check(self, message: Addressed) -> None:
        """Refuse what would spoil the sum for the other devices."""
        match message:
            case Advert(keys=keys):
                publics = [sealing_key(keys), masking_key(keys)]
                for public in publics:
                    self._key.agree(public, self.roster.context)
                for other in self._adverts.values():
                    publics += [sealing_key(other.keys), masking_key(other.keys)]
                require(len(set(publics)) == len(publics), "The advert repeats a key.")
            case Shares(boxes=boxes) | Confirm(boxes=boxes):
                require(owners(boxes) == self.invited, "The message needs exactly one box for each peer.")
            case Upload(words=words):
                require(len(words) == 8 * self.roster.encoding.words, "The upload has the wrong length.")
            case Reveal(device=device, seeds=seeds, keys=keys):
                asked = sorted(self._uploads), sorted(self._shares.keys() - self._uploads.keys())
                require(
                    (list(owners(seeds)), list(owners(keys))) == asked, "The shares are for another list."
                )
                place = sorted(self._adverts).index(device)
                for start, shares in ((0, seeds), (FINGERPRINT_SIZE, keys)):
                    for dealer, share in shares:
                        dealt = self._shares[dealer].fingerprints[place][1][start : start + FINGERPRINT_SIZE]
                        require(fingerprint(share) == dealt, "A share is not the one that was dealt.")

    def _add(self, upload: Upload) -> None:
        words = np.frombuffer(upload.words, WORD)
        if self._total is None:
            self._total = words.astype(np.int64)
        else:
            self._total += words
        self._added.add(upload.device)

    def record(self, message: Addressed) -> None:
        self.accepted[_STAGES[type(message)]][message.device] = message  # type: ignore[assignment]


def _stripped(message: Addressed) -> Addressed:
    """An upload's tag stands for its words."""
    return replace(message, words=b"") if isinstance(message, Upload) else message

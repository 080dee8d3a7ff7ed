"""A device's side of one masked sum.

Its vector is hidden twice: by a mask for each peer, which that peer's cancels, and by a mask of its own.
The server may later rebuild the own mask of a survivor, or the peer masks of a dropout, but never both.
"""

import os
from collections.abc import MutableSet
from dataclasses import dataclass, field
from typing import Self, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tierfed.core.arrays import Floats
from tierfed.privacy.masks import shamir
from tierfed.privacy.masks.messages import (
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
    advert_statement,
    masking_key,
    sealing_key,
    verify_keys,
)
from tierfed.privacy.masks.primitives import KEY_SIZE, WORD, KeyPair, apply_masks, fingerprint, seal, unseal
from tierfed.privacy.wire import Enrolled, Members, Message, Parcels, Repeated, digest, owners, require

_ORDER = (Peers, Inbox, Survivors, Quorum)
Reply = TypeVar("Reply", bound=Tagged)


@dataclass(frozen=True)
class _Saved(Message, kind=11):
    roster: bytes
    advert: bytes
    secrets: bytes = field(repr=False)
    answered: Parcels
    sealing: Parcels = field(repr=False)
    masking: Parcels
    held: Parcels = field(repr=False)
    survivors: Members


class Device:
    """Call `share`, `upload`, `confirm` and `reveal` in turn, once each, after sending `advert`.

    A call that raises `Refused` changes nothing. A device that must outlive a crash stores `save()`
    together with each reply before sending it, and later resends those bytes: it never answers twice.
    """

    def __init__(self, roster: Roster, advert: Advert, secrets: bytes) -> None:
        """Use `join` or `restore`."""
        self.roster, self.advert, self.id = roster, advert, advert.device
        self._secrets = secrets
        self._sealer, self._masker, self._seed = _unpack(secrets)
        self._server = self._sealer.agree(roster.server_key, roster.context)
        self._answered: list[bytes] = []  # A digest of each request answered so far.
        self._sealing: dict[int, bytes] = {}  # The key of the boxes to and from each peer.
        self._masking: dict[int, bytes] = {}  # Each peer's public masking key.
        self._held: dict[int, bytes] = {}  # Our shares of each peer's seed and masking key.
        self._survivors: Members = ()

    @classmethod
    def join(
        cls,
        roster: Roster,
        device: int,
        identity: Ed25519PrivateKey,
        *,
        joined: MutableSet[bytes],
        min_group: int = 3,
    ) -> Self:
        """Make fresh keys for a sum. `min_group` is the device's own policy, which no server can lower.

        `joined` is the device's lasting record of sum ids, and gains this one. A sum that was redone with
        other members would expose the difference.
        """
        require(roster.sum_id not in joined, "This device has already taken part in this sum.")
        require(device in roster.places, f"Device {device} is not a member of this sum.")
        require(
            roster.threshold >= min_group,
            f"This sum could be opened over {roster.threshold} devices; the policy asks for {min_group}.",
        )
        secrets = os.urandom(KEY_SIZE) + shamir.new_secret() + shamir.new_secret()
        sealer, masker, _ = _unpack(secrets)
        keys = sealer.public + masker.public
        signature = identity.sign(advert_statement(roster, device, keys))
        member = cls(roster, Advert(roster.sum_id, device, keys + signature), secrets)
        joined.add(roster.sum_id)
        return member

    def share(self, request: Peers, enrolled: Enrolled) -> Shares:
        """Deal out both secrets. `enrolled` must come from a source that the server cannot forge."""
        self._expect(request, Peers)
        peers = dict(request.keys)
        self._require_quorum(owners(request.keys), self.roster.members)
        require(peers[self.id] == self.advert.keys, "The server changed this device's keys.")
        publics = {part(keys) for keys in peers.values() for part in (sealing_key, masking_key)}
        require(len(publics) == 2 * len(peers), "Two devices have the same key.")
        for peer, keys in peers.items():
            if peer != self.id:
                verify_keys(self.roster, enrolled, peer, keys)
        context, places = self.roster.context, [self.roster.places[peer] for peer in peers]
        self._sealing = {peer: self._sealer.agree(sealing_key(keys), context) for peer, keys in peers.items()}
        self._masking = {peer: masking_key(keys) for peer, keys in peers.items()}
        seed_shares = shamir.split(self._seed, places, self.roster.threshold)
        key_shares = shamir.split(self._masker.secret, places, self.roster.threshold)
        boxes, fingerprints = [], []
        for peer, seed, key in zip(peers, seed_shares, key_shares, strict=True):
            boxes.append((peer, seal(self._sealing[peer], seed + key, _label(b"shares", self.id, peer))))
            fingerprints.append((peer, fingerprint(seed) + fingerprint(key)))
        return self._answer(request, Shares(self.roster.sum_id, self.id, tuple(boxes), tuple(fingerprints)))

    def upload(self, request: Inbox, vector: Floats, weight: float) -> Upload:
        """Mask `weight` and `weight * vector`. After `OutOfRange`, the device should stay silent."""
        self._expect(request, Inbox)
        self._require_quorum(owners(request.boxes), tuple(self._sealing))
        held = self._open(request.boxes, b"shares")
        words = self.roster.encoding.encode(vector, weight)
        peers = [peer for peer in held if peer != self.id]
        keys = {peer: self._masker.agree(self._masking[peer], self.roster.context) for peer in peers}
        apply_masks(
            words,
            plus=[self._seed, *(keys[peer] for peer in peers if peer > self.id)],
            minus=[keys[peer] for peer in peers if peer < self.id],
        )
        self._held = held
        data = words.astype(WORD, copy=False).data.cast("B").toreadonly()
        return self._answer(request, Upload(self.roster.sum_id, self.id, data))

    def confirm(self, request: Survivors) -> Confirm:
        """Commit to one list of survivors, for good."""
        self._expect(request, Survivors)
        self._require_quorum(request.members, tuple(self._held))
        self._survivors = request.members
        purpose = self._confirmation()
        boxes = tuple(
            (peer, seal(self._sealing[peer], b"", _label(purpose, self.id, peer))) for peer in request.members
        )
        return self._answer(request, Confirm(self.roster.sum_id, self.id, boxes))

    def reveal(self, request: Quorum) -> Reveal:
        """Give shares, once a threshold has confirmed the same list. Two lists cannot both get so many."""
        self._expect(request, Quorum)
        self._require_quorum(owners(request.boxes), self._survivors)
        self._open(request.boxes, self._confirmation())
        dropped = [peer for peer in self._held if peer not in self._survivors]
        seeds = tuple((peer, self._held[peer][: shamir.SIZE]) for peer in self._survivors)
        keys = tuple((peer, self._held[peer][shamir.SIZE :]) for peer in dropped)
        self._held, self._sealing = {}, {}
        return self._answer(request, Reveal(self.roster.sum_id, self.id, seeds, keys))

    def save(self) -> bytes:
        """The device's state, secrets included. Keep only the newest, and delete it when the sum ends."""
        return _Saved(
            self.roster.to_bytes(),
            self.advert.to_bytes(),
            self._secrets,
            tuple(enumerate(self._answered)),
            tuple(self._sealing.items()),
            tuple(self._masking.items()),
            tuple(self._held.items()),
            self._survivors,
        ).to_bytes()

    @classmethod
    def restore(cls, state: bytes) -> Self:
        saved = _Saved.from_bytes(state)
        device = cls(Roster.from_bytes(saved.roster), Advert.from_bytes(saved.advert), saved.secrets)
        device._answered = [request for _, request in saved.answered]
        device._sealing, device._masking = dict(saved.sealing), dict(saved.masking)
        device._held, device._survivors = dict(saved.held), saved.survivors
        return device

    def _expect(self, request: Tagged, kind: type[Tagged]) -> None:
        require(isinstance(request, kind), f"Expected {kind.__name__}, not {type(request).__name__}.")
        request.authenticate(self._server)
        if _content(request) in self._answered:
            raise Repeated(f"This {kind.__name__} message has been answered.")
        turn = _ORDER[len(self._answered) :][:1]
        require(turn == (kind,), f"{kind.__name__} is out of turn: a device answers each stage once.")

    def _answer(self, request: Tagged, reply: Reply) -> Reply:
        self._answered.append(_content(request))
        return reply.tagged(self._server)

    def _require_quorum(self, devices: Members, known: Members) -> None:
        require(self.id in devices, "The list leaves out this device.")
        require(set(devices) <= set(known), "The list names a device that missed an earlier stage.")
        require(len(devices) >= self.roster.threshold, "The list is too short to hide this device's vector.")

    def _open(self, boxes: Parcels, purpose: bytes) -> dict[int, bytes]:
        return {peer: unseal(self._sealing[peer], box, _label(purpose, peer, self.id)) for peer, box in boxes}

    def _confirmation(self) -> bytes:
        return b"survivors" + b"".join(peer.to_bytes(8) for peer in self._survivors)


def _unpack(secrets: bytes) -> tuple[KeyPair, KeyPair, bytes]:
    return KeyPair(secrets[:KEY_SIZE]), KeyPair(secrets[KEY_SIZE : 2 * KEY_SIZE]), secrets[2 * KEY_SIZE :]


def _content(request: Tagged) -> bytes:
    return digest(*request.pieces(without="tag"))


def _label(purpose: bytes, sender: int, recipient: int) -> bytes:
    """Both directions share a key, so the label keeps a box from being turned back to its sender."""
    return sender.to_bytes(8) + recipient.to_bytes(8) + purpose

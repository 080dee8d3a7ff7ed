"""What the drivers of secure sums share: enrolled identities, and a meter on the links."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tierfed.core.arrays import Floats, Ids
from tierfed.core.errors import InputError
from tierfed.core.sums import Traffic
from tierfed.privacy.wire import Message

Tap: TypeAlias = Callable[[int, Message], None]


class Parties:
    """The devices of a simulated federation. `tap` is shown every message that an edge receives."""

    def __init__(self, traffic: Traffic, min_group: int, tap: Tap | None) -> None:
        if min_group < 2:
            raise InputError("A sum over one device hides nothing. Set min_group to 2 or more.")
        self.traffic, self.min_group, self._tap = traffic, min_group, tap
        self.identities: dict[int, Ed25519PrivateKey] = {}
        self.enrolled: dict[int, Ed25519PublicKey] = {}

    def enrol(self, groups: Sequence[Ids]) -> dict[int, int]:
        """Give newcomers an identity. Returns the index of each device's group."""
        places = {device: place for place, group in enumerate(groups) for device in group.tolist()}
        if len(places) != sum(map(len, groups)):
            raise ValueError("A device may be in only one group of a sum.")
        for device in places.keys() - self.identities.keys():
            self.identities[device] = Ed25519PrivateKey.generate()
            self.enrolled[device] = self.identities[device].public_key()
        return places

    def upstream(self, sender: int, message: Message) -> None:
        self.traffic.device_up += message.size
        if self._tap:
            self._tap(sender, message)


def claim(waiting: dict[int, int], devices: Ids, vectors: Floats, weights: Floats) -> list[int]:
    """Take `devices` out of those that have yet to add, and return the index of each one's group."""
    ids = devices.tolist()
    if not len(ids) == len(vectors) == len(weights):
        raise ValueError("Each device needs one vector and one weight.")
    if len(set(ids)) != len(ids) or not all(device in waiting for device in ids):
        raise ValueError("Only members of an open sum may add to it, and each only once.")
    return [waiting.pop(device) for device in ids]

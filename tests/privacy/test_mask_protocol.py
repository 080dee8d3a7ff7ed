"""Real devices and a real server, wired together through bytes."""

from contextlib import suppress
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from tierfed.privacy.fixed_point import ImplausibleSum, OutOfRange
from tierfed.privacy.masks import Device, Server, Stage, shamir
from tierfed.privacy.masks.messages import (
    Advert,
    Quorum,
    Reveal,
    Survivors,
    Upload,
    advert_statement,
    masking_key,
)
from tierfed.privacy.masks.primitives import KeyPair, apply_masks
from tierfed.privacy.wire import Message, Refused, Repeated, TooFew, owners

STAGES = list(Stage)[:5]
LENGTH = 6


def carried(message):
    data = message.to_bytes()
    assert len(data) == message.size
    return Message.from_bytes(data)


class Group:
    """Seven devices by default, of which five must stay."""

    def __init__(self, size=7, sum_id=b"job/1", identities=None):
        self.identities = identities or {device: Ed25519PrivateKey.generate() for device in range(size)}
        self.enrolled = {device: key.public_key() for device, key in self.identities.items()}
        self.server = Server.open(sum_id, range(size), self.enrolled, length=LENGTH)
        self.roster = self.server.roster
        self.vectors = np.random.default_rng(0).normal(size=(size, LENGTH))
        self.devices, self.sent = {}, []

    def answer(self, device, request=None):
        request = request or carried(self.server.request(device))
        assert request.size <= self.roster.max_message_size
        if self.server.stage == Stage.ADVERT:
            self.devices[device] = Device.join(request, device, self.identities[device], joined=set())
            return self.devices[device].advert
        member = self.devices[device]
        return {
            Stage.SHARES: lambda: member.share(request, self.enrolled),
            Stage.UPLOAD: lambda: member.upload(request, self.vectors[device], device + 1),
            Stage.CONFIRM: lambda: member.confirm(request),
            Stage.REVEAL: lambda: member.reveal(request),
        }[self.server.stage]()

    def send(self, message):
        assert message.size <= self.roster.max_message_size
        self.server.receive(carried(message))
        self.sent.append(message)

    def run(self, until=Stage.DONE, silent=None):
        """`silent` maps a device to the stage at which it drops out."""
        while self.server.stage < until:
            for device in self.server.awaited:
                if (silent or {}).get(device) != self.server.stage:
                    self.send(self.answer(device))
            self.server.advance()
        return self

    def tagged(self, message):
        """What the server, or the message's own device, could send in place of the truth."""
        return message.tagged(self.server._channel(message.device))

    def assert_sums(self, survivors):
        partial, weights = self.run().server.result(), np.array(survivors) + 1
        assert partial.devices.tolist() == list(survivors)
        assert partial.weight == weights.sum()
        np.testing.assert_allclose(partial.total, weights @ self.vectors[list(survivors)], rtol=0, atol=3e-7)

    def assert_server_refuses(self, message, match=None, error=Refused):
        def state():
            return self.server.save(), None if self.server._total is None else self.server._total.tobytes()

        before = state()
        with pytest.raises(error, match=match):
            self.server.receive(Message.from_bytes(message) if isinstance(message, bytes) else message)
        assert state() == before

    def assert_device_refuses(self, device, request, match=None, error=Refused):
        before = self.devices[device].save()
        with pytest.raises(error, match=match):
            self.answer(device, Message.from_bytes(request) if isinstance(request, bytes) else request)
        assert self.devices[device].save() == before


def damaged(data):
    """Each byte altered, cuts of many lengths, and a byte too many."""
    for place in range(len(data)):
        yield data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]
    yield from (data[:size] for size in range(0, len(data), 7))
    yield data + b"\0"


@given(st.dictionaries(st.integers(0, 6), st.sampled_from(STAGES), max_size=3))
def test_the_sum_survives_dropouts_at_any_stage_down_to_the_threshold(silent):
    group = Group()
    if len(silent) > 2:
        with pytest.raises(TooFew, match="needs 5"):
            group.run(silent=silent)
        assert group.server.stage == Stage.FAILED
        with pytest.raises(RuntimeError):
            group.server.result()
    else:
        group.run(silent=silent).assert_sums([d for d in range(7) if silent.get(d, 9) > Stage.UPLOAD])


def test_every_party_may_be_restarted_after_every_message():
    group = Group()
    while group.server.stage < Stage.DONE:
        for device in group.server.awaited:
            if (device, group.server.stage) != (2, Stage.UPLOAD):
                group.send(group.answer(device))
                group.server = Server.restore(group.server.save(), group.enrolled)
                group.devices[device] = Device.restore(group.devices[device].save())
                group.assert_server_refuses(group.sent[-1], error=Repeated)
        group.server.advance()
        group.server = Server.restore(group.server.save(), group.enrolled)
    with pytest.raises(RuntimeError, match="not been added"):
        group.server.result()
    uploads = [message for message in group.sent if isinstance(message, Upload)]
    assert group.server.missing == (0, 1, 3, 4, 5, 6)
    with pytest.raises(Refused, match="altered"):
        group.server.readd(replace(uploads[0], words=uploads[1].words))
    for upload in reversed(uploads):
        group.server.readd(upload)
    with pytest.raises(Refused, match="already in the sum"):
        group.server.readd(uploads[0])
    group.assert_sums([0, 1, 3, 4, 5, 6])


@pytest.mark.parametrize("stage", STAGES)
def test_the_server_refuses_damaged_replayed_and_foreign_messages(stage):
    group = Group(4).run(stage)
    group.send(group.answer(1))
    message = group.answer(0)
    for data in damaged(message.to_bytes()):
        group.assert_server_refuses(data)
    for sum_id in (b"job/1", b"job/2"):
        group.assert_server_refuses(Group(4, sum_id, group.identities).run(stage).answer(0))
    group.assert_server_refuses(replace(message, device=2))
    group.assert_server_refuses(group.server.request(0), "Devices send no")
    group.send(message)
    for earlier in group.sent:
        group.assert_server_refuses(earlier, error=Repeated)
    group.assert_sums(range(4))


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_device_refuses_damaged_replayed_and_foreign_requests(stage):
    group = Group(3).run(stage)
    request = group.server.request(0)
    for data in damaged(request.to_bytes()):
        group.assert_device_refuses(0, data)
    group.assert_device_refuses(0, group.server.request(1))
    group.assert_device_refuses(0, Group(3, identities=group.identities).run(stage).server.request(0))
    reply = group.answer(0, request)
    group.assert_device_refuses(0, group.server.request(0), error=Repeated)
    group.send(reply)
    group.assert_sums(range(3))


@pytest.mark.parametrize(
    ("stage", "change", "reason"),
    [
        (Stage.SHARES, lambda m: {"boxes": m.boxes[1:], "fingerprints": m.fingerprints[1:]}, "one box"),
        (Stage.UPLOAD, lambda m: {"words": m.words[8:]}, "wrong length"),
        (Stage.CONFIRM, lambda m: {"boxes": m.boxes[1:]}, "one box"),
        (Stage.REVEAL, lambda m: {"seeds": m.seeds[1:], "keys": m.seeds[:1]}, "another list"),
        (Stage.REVEAL, lambda m: {"seeds": ((0, bytes(32)), *m.seeds[1:])}, "not the one that was dealt"),
    ],
)
def test_a_member_that_sends_a_misshapen_message_only_drops_out(stage, change, reason):
    group = Group().run(stage)
    message = group.answer(0)
    group.assert_server_refuses(group.tagged(replace(message, **change(message))), reason)
    group.run(silent={0: stage}).assert_sums(range(0 if stage > Stage.UPLOAD else 1, 7))


def test_the_server_refuses_adverts_from_strangers_and_with_bad_keys():
    group = Group()
    group.send(group.answer(1))

    def advert(device, keys, identity):
        return Advert(b"job/1", device, keys + identity.sign(advert_statement(group.roster, device, keys)))

    good, stranger = group.answer(0).keys[:64], Ed25519PrivateKey.generate()
    group.assert_server_refuses(advert(0, good, stranger), "signature of device 0")
    group.assert_server_refuses(advert(9, good, stranger), "not a member")
    group.assert_server_refuses(advert(0, good[:32] + bytes(32), group.identities[0]), "known shared")
    group.assert_server_refuses(advert(0, group.sent[0].keys[:64], group.identities[0]), "repeats a key")
    group.assert_server_refuses(advert(1, good, group.identities[1]), "already sent another")
    del group.enrolled[0]
    group.assert_server_refuses(advert(0, good, group.identities[0]), "not enrolled")


def test_a_second_upload_and_one_from_a_dropout_are_refused():
    group = Group().run(Stage.UPLOAD, silent={6: Stage.SHARES})
    upload = group.answer(0)
    group.send(upload)
    group.assert_server_refuses(group.tagged(replace(upload, words=bytes(len(upload.words)))), "another")
    group.assert_server_refuses(group.tagged(replace(upload, device=6)), "dropped out")
    group.assert_sums(range(6))


def test_a_garbage_upload_is_caught_as_an_implausible_sum():
    group = Group().run(Stage.UPLOAD)
    upload = group.answer(0)
    group.send(group.tagged(replace(upload, words=np.random.default_rng(0).bytes(len(upload.words)))))
    with pytest.raises(ImplausibleSum):
        group.run().server.result()


def test_a_device_with_a_vector_that_is_not_finite_drops_out():
    group = Group().run(Stage.UPLOAD)
    group.vectors[0, 0] = np.nan
    group.assert_device_refuses(0, group.server.request(0), error=OutOfRange)
    group.run(silent={0: Stage.UPLOAD}).assert_sums(range(1, 7))


def test_a_late_upload_is_refused_and_cannot_be_unmasked():
    group = Group().run(Stage.UPLOAD)
    late = group.answer(0)
    group.run(Stage.CONFIRM, silent={0: Stage.UPLOAD}).assert_server_refuses(late, "too late")
    group.assert_sums(range(1, 7))
    with pytest.raises(Refused, match="never accepted"):
        group.server.readd(late)

    # The server has rebuilt the late device's masking key, so it can strip the masks of all pairs.
    reveals = [message for message in group.sent if isinstance(message, Reveal)]
    weights = shamir.lagrange_weights([group.roster.places[reveal.device] for reveal in reveals])
    masker = KeyPair(shamir.combine([dict(reveal.keys)[0] for reveal in reveals], weights))
    publics = [masking_key(group.devices[peer].advert.keys) for peer in range(1, 7)]
    words = np.frombuffer(late.words, np.int64).copy()
    apply_masks(words, plus=[], minus=[masker.agree(public, group.roster.context) for public in publics])
    plain = group.roster.encoding.encode(group.vectors[0], 1)
    assert (words != plain).all()
    # Exactly the device's own mask is left, and of that no share was given.
    assert not any(0 in owners(reveal.seeds) for reveal in reveals)
    apply_masks(words, plus=[], minus=[group.devices[0]._seed])
    np.testing.assert_array_equal(words, plain)


def test_a_device_never_gives_both_kinds_of_share_even_after_a_restart():
    group = Group().run(Stage.REVEAL)
    quorum, without_0 = group.server.request(1), group.tagged(Survivors(b"job/1", 1, (1, 2, 3, 4, 5, 6)))
    with pytest.raises(Refused, match="each stage once"):
        Device.restore(group.devices[1].save()).confirm(without_0)
    reveal = group.answer(1, quorum)
    assert (owners(reveal.seeds), reveal.keys) == (tuple(range(7)), ())
    for device in (group.devices[1], Device.restore(group.devices[1].save())):
        with pytest.raises(Refused, match="each stage once"):
            device.confirm(without_0)
        with pytest.raises(Refused, match="each stage once"):
            device.reveal(group.tagged(replace(quorum, boxes=quorum.boxes[1:])))
    with pytest.raises(Refused, match="Both kinds"):
        replace(reveal, keys=reveal.seeds[:1])


@pytest.mark.parametrize("misled", range(1, 7))
def test_a_server_that_shows_two_lists_gets_shares_for_at_most_one(misled):
    group = Group().run(Stage.CONFIRM)
    lists = {device: tuple(range(1 if 1 <= device <= misled else 0, 7)) for device in range(7)}
    confirms = {d: group.answer(d, group.tagged(Survivors(b"job/1", d, lists[d]))) for d in range(7)}
    answered = set()
    for device in range(7):
        agreeing = [peer for peer in range(7) if lists[peer] == lists[device]]
        for senders in (range(1, 7), agreeing):
            boxes = tuple((p, box) for p in senders if (box := dict(confirms[p].boxes).get(device)))
            with suppress(Refused):
                group.devices[device].reveal(group.tagged(Quorum(b"job/1", device, boxes)))
                answered.add(lists[device])
    shown = list(lists.values())
    assert answered == {survivors for survivors in shown if shown.count(survivors) >= 5}
    assert len(answered) <= 1


def test_a_devices_own_confirmations_cannot_be_turned_back_to_it():
    group = Group().run(Stage.CONFIRM)
    echo = Quorum(b"job/1", 0, group.answer(0).boxes)
    with pytest.raises(Refused, match="sealed box"):
        group.devices[0].reveal(group.tagged(echo))


@pytest.mark.parametrize(
    ("stage", "part"),
    [(Stage.SHARES, "keys"), (Stage.UPLOAD, "boxes"), (Stage.CONFIRM, "members"), (Stage.REVEAL, "boxes")],
)
def test_a_device_refuses_a_list_that_is_short_or_leaves_it_out(stage, part):
    group = Group().run(stage)
    request = group.server.request(0)
    for kept, reason in ((slice(4), "too short"), (slice(1, None), "leaves out")):
        group.assert_device_refuses(
            0, group.tagged(replace(request, **{part: getattr(request, part)[kept]})), reason
        )


def test_a_survivor_must_have_shared_its_keys():
    group = Group().run(Stage.CONFIRM, silent={6: Stage.SHARES})
    group.assert_device_refuses(0, group.tagged(Survivors(b"job/1", 0, tuple(range(7)))), "earlier stage")


def test_a_server_cannot_put_in_its_own_keys_or_those_of_another_sum():
    group = Group().run(Stage.SHARES)
    request = group.server.request(0)
    invented = Device.join(group.roster, 6, Ed25519PrivateKey.generate(), joined=set())
    other_members = Device.join(
        replace(group.roster, members=(4, 5, 6)), 6, group.identities[6], joined=set()
    )
    other_id = Device.join(replace(group.roster, sum_id=b"job/0"), 6, group.identities[6], joined=set())
    for impostor in (invented, other_members, other_id):
        forged = replace(request, keys=(*request.keys[:6], (6, impostor.advert.keys)))
        group.assert_device_refuses(0, group.tagged(forged), "signature of device 6")


def test_a_device_keeps_its_policy_and_never_redoes_a_sum_with_other_members():
    group, joined = Group(), set()
    with pytest.raises(Refused, match="policy asks for 6"):
        Device.join(group.roster, 0, group.identities[0], joined=joined, min_group=6)
    with pytest.raises(Refused, match="not a member"):
        Device.join(group.roster, 7, group.identities[0], joined=joined)
    Device.join(group.roster, 0, group.identities[0], joined=joined)
    with pytest.raises(Refused, match="already taken part"):
        Device.join(replace(group.roster, members=(0, 1, 2)), 0, group.identities[0], joined=joined)


@pytest.mark.parametrize(
    "change",
    [
        {"members": (0, 1)},
        {"members": (0, 1, 1)},
        {"members": (2, 1, 0)},
        {"members": [0, 1, 2]},
        {"members": (-1, 0, 1)},
        {"min_group": 1},
        {"length": 2**40},
        {"length": 1.0},
        {"statistics": 1},
        {"sum_id": b""},
        {"sum_id": "text"},
        {"server_key": b"short"},
    ],
    ids=str,
)
def test_messages_are_checked_when_built(change):
    with pytest.raises(Refused):
        replace(Group(3).roster, **change)


def test_messages_are_frozen_and_versioned():
    roster = Group(3).roster
    with pytest.raises(FrozenInstanceError):
        roster.min_group = 2
    with pytest.raises(Refused, match="version 2"):
        Message.from_bytes(b"\2" + roster.to_bytes()[1:])
    with pytest.raises(Refused, match="not expected"):
        Upload.from_bytes(roster.to_bytes())


def test_the_decoder_gives_back_the_same_bytes_or_refuses():
    random, group = np.random.default_rng(0), Group(3).run()
    samples = [message.to_bytes() for message in (group.roster, *group.sent)]
    decoded = 0
    for _ in range(4000):
        data = bytearray(samples[random.integers(len(samples))])
        start = random.integers(min(len(data), 90))
        data[start : start + random.integers(3)] = random.bytes(random.integers(3))
        with suppress(Refused):
            assert Message.from_bytes(bytes(data)).to_bytes() == data
            decoded += 1
    assert 0 < decoded < 4000

import base64
import dataclasses

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from tierfed.core.errors import InputError
from tierfed.privacy.wire import Message, Refused
from tierfed.protocol.admission import MAX_MESSAGE, Details, Door, Joining, Plea
from tierfed.protocol.credentials import LIFETIME, MAX_NAME, Code, Credential, Expired, Role, is_name, sign
from tierfed.protocol.signing import WINDOW, Replays, Stale, Stamp, stamp

NOW = 1_800_000_000
ROOT = Ed25519PrivateKey.generate()


def member(id, role, name="someone", root=ROOT):
    key = Ed25519PrivateKey.generate()
    return key, Credential.issue(root, id, role, name, key.public_key().public_bytes_raw(), NOW).to_bytes()


EDGE_KEY, EDGE = member(2, Role.EDGE)
DEVICE_KEY, DEVICE = member(7, Role.DEVICE, "mill on the hill")
DETAILS = Details(serial=1, position=(48.137, 11.575))


def door():
    return Door(EDGE_KEY, 2, ROOT.public_key(), Replays())


def joining(key=DEVICE_KEY, credential=DEVICE, details=DETAILS):
    return Joining(key, credential, ROOT.public_key(), 2, details)


def flipped(data, where):
    changed = bytearray(data)
    changed[where // 8 % len(data)] ^= 1 << where % 8
    return bytes(changed)


def join(device, edge, carry=lambda step, data: data, outcome="admitted"):
    plea = device.plea(carry(0, edge.challenge(EDGE, NOW)), NOW)
    applicant = edge.hear(carry(1, plea), NOW)
    return applicant, device.verdict(carry(2, edge.answer(applicant, outcome, 5, 600, NOW)))


def test_a_join_tells_the_edge_a_rough_position_and_the_device_its_session():
    applicant, verdict = join(joining(), door())
    assert (applicant.credential.id, applicant.details.position) == (7, (48.14, 11.57))
    assert (verdict.outcome, verdict.cluster, verdict.edge, verdict.seconds) == ("admitted", 5, 2, 600)


def test_a_representative_sees_no_secret_and_always_the_same_lengths():
    def seen(device, outcome):
        carried = []
        join(device, door(), lambda _, data: carried.append(data) or data, outcome)
        return carried

    longest = Details(serial=2**63 - 1, position=(-89.99, -179.99), offer=".".join(["a" * 62] * 4) + ":65535")
    first = seen(joining(), "admitted")
    second = seen(joining(*member(2**62, Role.DEVICE, "x" * MAX_NAME), longest), "revoked")
    assert list(map(len, first)) == list(map(len, second))
    assert max(map(len, first)) <= MAX_MESSAGE
    for secret in (b"mill", b"48.14", b"admitted", DEVICE_KEY.public_key().public_bytes_raw()):
        assert secret not in b"".join(first)


@settings(max_examples=200)
@given(step=st.integers(0, 2), where=st.integers(0, 8 * MAX_MESSAGE))
def test_any_bit_that_a_representative_flips_is_noticed(step, where):
    with pytest.raises(Refused):
        join(joining(), door(), lambda now, data: flipped(data, where) if now == step else data)


def test_a_plea_counts_once_and_not_late_nor_after_a_restart():
    edge = door()
    plea = joining().plea(edge.challenge(EDGE, NOW), NOW)
    late = joining().plea(edge.challenge(EDGE, NOW), NOW)
    edge.hear(plea, NOW)
    for hearer, message, now in ((edge, plea, NOW), (door(), plea, NOW), (edge, late, NOW + WINDOW + 1)):
        with pytest.raises(Refused):
            hearer.hear(message, now)


def test_a_representative_cannot_spend_a_challenge_or_swap_messages_between_joins():
    edge, device, other = door(), joining(), joining(*member(8, Role.DEVICE))
    challenge = edge.challenge(EDGE, NOW)
    plea, others = device.plea(challenge, NOW), other.plea(challenge, NOW)
    with pytest.raises(Refused):
        edge.hear(dataclasses.replace(Plea.from_bytes(plea), hello=other.hello).to_bytes(), NOW)
    with pytest.raises(Refused):
        device.verdict(edge.answer(edge.hear(others, NOW), "revoked", 0, 0, NOW))
    assert edge.hear(plea, NOW).credential.id == 7


@pytest.mark.parametrize(
    "key, credential",
    [
        member(2, Role.DEVICE),
        member(3, Role.EDGE),
        member(2, Role.EDGE, root=Ed25519PrivateKey.generate()),
        (DEVICE_KEY, EDGE),
    ],
    ids=["a device", "another edge", "another root", "a stolen credential"],
)
def test_a_device_seals_its_claim_only_to_the_edge_that_it_asked_for(key, credential):
    with pytest.raises(Refused):
        joining().plea(Door(key, 2, ROOT.public_key(), Replays()).challenge(credential, NOW), NOW)


@pytest.mark.parametrize(
    "key, credential",
    [
        member(7, Role.OPERATOR),
        member(7, Role.DEVICE, root=Ed25519PrivateKey.generate()),
        (Ed25519PrivateKey.generate(), DEVICE),
    ],
    ids=["an operator", "another root", "a stolen credential"],
)
def test_an_edge_hears_only_an_enrolled_device(key, credential):
    with pytest.raises(Refused):
        join(joining(key, credential), door())


def test_a_credential_expires_and_a_signature_serves_one_purpose():
    credential = Credential.verified(DEVICE, ROOT.public_key())
    credential.check_current(NOW + LIFETIME - 1)
    with pytest.raises(Expired):
        credential.check_current(NOW + LIFETIME)
    credential.vouches("job", b"text", sign(DEVICE_KEY, "job", b"text"))
    with pytest.raises(Refused):
        credential.vouches("job", b"text", sign(DEVICE_KEY, "request", b"text"))


@pytest.mark.parametrize("name", ["", " a", "a\n", "\x1b[2J", "é" * 51, "\udc80", "a\u202eb"])
def test_some_text_is_no_name(name):
    assert not is_name(name)


def stamped(body=b"body"):
    return stamp(DEVICE_KEY, DEVICE, "PUT", "/a?b=1", body, recipient=2, epoch=bytes(16), now=NOW)


def check(header, recipient=2, method="PUT", target=b"/a?b=1", body=b"body"):
    parsed = Stamp.parse(header)
    parsed.verify(Credential.verified(parsed.credential, ROOT.public_key()), recipient, method, target)
    parsed.check_body(body)


@pytest.mark.parametrize(
    "change", [{"recipient": 3}, {"method": "GET"}, {"target": b"/a?b=2"}, {"body": b""}]
)
def test_a_signature_covers_the_whole_request(change):
    header = stamped().header().encode()
    check(header)
    with pytest.raises(Refused):
        check(header, **change)


@settings(max_examples=200)
@given(where=st.integers(0, 4000))
def test_any_bit_flipped_in_a_stamp_is_noticed(where):
    scheme, data = stamped().header().encode().split()
    with pytest.raises(Refused):
        check(scheme + b" " + base64.b64encode(flipped(base64.b64decode(data), where)))


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(-40, 40), st.integers(-40, 40), st.none() | st.integers(0, 50))))
def test_no_request_is_accepted_twice_however_the_clock_moves(steps):
    replays, now, sent, accepted = Replays(), NOW, [], []
    for step, skew, again in steps:
        now += step
        fresh = again is None or not sent
        request = (replays.epoch, now + skew, bytes([len(sent)])) if fresh else sent[again % len(sent)]
        sent.append(request)
        try:
            replays.accept(*request, now)
            accepted.append(request)
            assert abs(request[1] - now) <= WINDOW + 1
        except Refused as error:
            assert not fresh or (isinstance(error, Stale) and (step < 0 or abs(skew) >= WINDOW))
    assert len(accepted) == len(set(accepted))


@given(st.sampled_from([Role.DEVICE, Role.EDGE]), st.binary(min_size=48, max_size=48), st.data())
def test_a_code_reads_back_and_a_damaged_one_is_refused(role, keys, data):
    code = Code(role, keys[:32], keys[32:], "https://fl.example.org:8443")
    text = str(code)
    assert Code.parse(f" {text}\n") == code
    assert text.replace("_", "").isalnum()
    at = data.draw(st.integers(0, len(text) - 1))
    for damaged in (text[:at], text[:at] + ("a" if text[at] != "a" else "b") + text[at + 1 :]):
        with pytest.raises(InputError):
            Code.parse(damaged)


@st.composite
def mangled(draw):
    edge = door()
    challenge = edge.challenge(EDGE, NOW)
    data = draw(st.sampled_from([DEVICE, challenge, joining().plea(challenge, NOW), b""]))
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=20)) + data[start + draw(st.integers(0, 40)) :]


@settings(max_examples=200)
@given(mangled())
def test_decoders_refuse_rubbish_and_never_crash(data):
    device = joining()
    device.plea(door().challenge(EDGE, NOW), NOW)
    for decode in (lambda: door().hear(data, NOW), lambda: device.verdict(data), lambda: Stamp.parse(data)):
        with pytest.raises(Refused):
            decode()
    with pytest.raises(Refused):
        check(b"Tierfed " + base64.b64encode(data))
    with pytest.raises(InputError):
        Code.parse("edge1_" + data.decode("latin-1"))
    try:
        message = Message.from_bytes(data)
    except Refused:
        return
    assert message.to_bytes() == data

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import phe
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from gmpy2 import mpz, powmod
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tierfed.core.errors import InputError
from tierfed.privacy.fixed_point import ImplausibleSum
from tierfed.privacy.paillier import (
    Certificate,
    Edge,
    PrivateKey,
    PublicKey,
    Terms,
    blinding,
    encrypt_upload,
    open_total,
    packing,
)
from tierfed.privacy.wire import Message, Refused, Repeated, TooFew

ROOT = Ed25519PrivateKey.generate()
IDENTITIES = {device: Ed25519PrivateKey.generate() for device in range(7)}
ENROLLED = {device: key.public_key() for device, key in IDENTITIES.items()}
VECTORS = np.random.default_rng(0).normal(size=(7, 5))


@pytest.fixture(scope="module")
def key():
    return PrivateKey.generate(2048)


@pytest.fixture(scope="module")
def terms(key):
    return Terms(b"job/1", Certificate.issue(key.public, ROOT).to_bytes(), 7, 3, 5, False)


def upload(terms, device, **policy):
    return encrypt_upload(
        terms, device, IDENTITIES[device], VECTORS[device], 2, root=ROOT.public_key(), **policy
    )


def edge_with(terms, devices):
    edge = Edge(terms, range(7), ENROLLED)
    for device in devices:
        edge.receive(Message.from_bytes(upload(terms, device).to_bytes()))
    return edge


def test_python_paillier_decrypts_ours_and_we_decrypt_its():
    key = PrivateKey.generate()
    n = int(key.public.n)
    public = phe.PaillierPublicKey(n)
    private = phe.PaillierPrivateKey(public, int(key.p), int(key.q))
    plaintexts = [0, 1, 2**3000 + 5, n - 1]
    ours, theirs = key.public.encrypt(plaintexts), [public.raw_encrypt(value) for value in plaintexts]
    assert n.bit_length() == 3072
    assert [private.raw_decrypt(int(ciphertext)) for ciphertext in ours] == plaintexts
    assert key.decrypt(theirs) == plaintexts
    assert key.decrypt(key.public.add(ours, theirs)) == [2 * value % n for value in plaintexts]


@given(exponent=st.binary(min_size=128, max_size=128))
def test_the_table_gives_the_plain_power(key, exponent):
    n, base = key.public.n, key.public.base
    assert blinding._raise(n, base, exponent) == powmod(base, int.from_bytes(exponent, "little"), n * n)


def test_equal_plaintexts_get_different_ciphertexts(key):
    assert len(set(key.public.encrypt([7] * 50))) == 50


@pytest.mark.parametrize(("helper", "made_here"), [("runs", 10), ("is absent", 20), ("fails", 20)])
def test_a_long_job_is_shared_with_the_helpers_that_run(key, monkeypatch, tmp_path, helper, made_here):
    monkeypatch.setattr(blinding, "HELPER_START", 3)
    monkeypatch.setattr(blinding, "_raise", Mock(wraps=blinding._raise))
    if helper == "is absent":
        monkeypatch.setattr(blinding.sys, "executable", str(tmp_path / "absent"))
    if helper == "fails":
        monkeypatch.setattr(blinding, "__file__", str(tmp_path / "absent.py"))
    made = blinding.blinders(key.public.n, key.public.base, 20, processes=3)
    assert blinding._raise.call_count == made_here
    assert len(set(made)) == 20
    assert key.decrypt(made) == [0] * 20


@given(words=arrays(np.int64, (2, 70), elements=st.sampled_from([-(2**62), 2**62 - 1, -1, 0, 1])))
def test_slots_do_not_carry_into_each_other(key, words):
    first, second = (packing.pack(key.public, row) for row in words)
    sums = [(a + b) % key.public.n for a, b in zip(first, second, strict=True)]
    np.testing.assert_array_equal(packing.unpack(key.public, sums, 70), words.sum(axis=0))


@pytest.mark.parametrize("bits", [512, 2047, 3073, 10**6])
def test_weak_and_odd_key_sizes_are_refused(bits):
    with pytest.raises(InputError, match="2048"):
        PrivateKey.generate(bits)


def test_the_primes_stay_out_of_logs(key):
    assert str(key.p) not in repr(key)


def test_the_cloud_opens_the_total_over_edges(key, terms):
    sums = [Message.from_bytes(edge_with(terms, part).close().to_bytes()) for part in ([6, 5, 4], [0, 1, 2])]
    partial = open_total(key, Terms.from_bytes(terms.to_bytes()), sums)
    assert max(sums[0].size, upload(terms, 0).size) <= terms.max_message_size
    assert (partial.devices.tolist(), partial.weight) == ([0, 1, 2, 4, 5, 6], 12)
    np.testing.assert_allclose(partial.mean, VECTORS[partial.devices].mean(axis=0), rtol=0, atol=3e-8)


def test_a_device_encrypts_only_to_a_sound_root_signed_key_and_within_its_policy(key, terms):
    forged = Certificate.issue(key.public, Ed25519PrivateKey.generate())
    with pytest.raises(Refused, match="root"):
        upload(replace(terms, certificate=forged.to_bytes()), 0)
    with pytest.raises(Refused, match="policy asks for 4"):
        upload(terms, 0, min_group=4)
    for weak in (PublicKey(mpz(35), mpz(2)), replace(key.public, base=key.public.n + 1)):
        with pytest.raises(Refused):
            Certificate.issue(weak, ROOT)


def test_an_edge_passes_on_no_sum_of_too_few_and_takes_no_late_upload(terms):
    edge = edge_with(terms, [0, 1])
    with pytest.raises(TooFew):
        edge.close()
    with pytest.raises(Refused, match="too late"):
        edge.receive(upload(terms, 2))


def test_an_edge_refuses_bad_uploads_and_its_sum_does_not_change(key, terms):
    edge, good = edge_with(terms, [0, 1]), upload(terms, 2)

    def signed(ciphertexts):
        signature = IDENTITIES[2].sign(terms.statement(2, ciphertexts))
        return replace(good, ciphertexts=ciphertexts, signature=signature)

    data, size = good.to_bytes(), len(good.ciphertexts)
    bad = [data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :] for place in range(len(data))]
    bad += [data[:place] for place in range(0, len(data), 11)]
    others = [signed(bytes(size)), signed(b"\xff" * size), signed(good.ciphertexts * 2), terms]
    others += [
        upload(terms, 0),
        upload(replace(terms, sum_id=b"job/2"), 2),
        upload(replace(terms, members=8), 2),
    ]
    for message in bad + [other.to_bytes() for other in others]:
        with pytest.raises(Refused):
            edge.receive(Message.from_bytes(message))
    edge.receive(good)
    with pytest.raises(Repeated):
        edge.receive(good)
    np.testing.assert_allclose(
        open_total(key, terms, [edge.close()]).mean, VECTORS[:3].mean(axis=0), atol=3e-8
    )


def test_the_cloud_refuses_sums_that_cannot_be_right(key, terms):
    part = edge_with(terms, [0, 1, 2]).close()
    for sums, error, reason in [
        ([], TooFew, "No edge"),
        ([part, part], Refused, "two edges"),
        ([replace(part, devices=(0,))], Refused, "too few"),
        ([replace(part, sum_id=b"job/2")], Refused, "another sum"),
        ([replace(part, devices=tuple(range(8)))], Refused, "room"),
        ([replace(part, devices=(0, 1, 2, 3))], ImplausibleSum, "garbled"),
        ([replace(part, ciphertexts=b"\1" * len(part.ciphertexts))], ImplausibleSum, "garbled"),
    ]:
        with pytest.raises(error, match=reason):
            open_total(key, terms, sums)

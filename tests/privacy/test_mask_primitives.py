from itertools import combinations

import gmpy2
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from tierfed.privacy.masks import shamir, threshold
from tierfed.privacy.masks.primitives import KeyPair, apply_masks
from tierfed.privacy.wire import Refused


def test_shares_live_in_a_field():
    assert gmpy2.is_prime(shamir.PRIME)


@given(st.lists(st.integers(1, 1024), min_size=2, max_size=6, unique=True), st.data())
def test_a_threshold_of_shares_gives_the_secret_and_one_fewer_does_not(holders, data):
    needed, secret = data.draw(st.integers(2, len(holders))), shamir.new_secret()
    shares = dict(zip(holders, shamir.split(secret, holders, needed), strict=True))
    for count in (needed - 1, needed):
        for chosen in combinations(holders, count):
            rebuilt = shamir.combine([shares[holder] for holder in chosen], shamir.lagrange_weights(chosen))
            assert (rebuilt == secret) == (count == needed)


@given(st.integers(3, 1024), st.integers(2, 10))
def test_any_two_quorums_share_more_than_a_third_of_the_group(n, min_group):
    assert threshold(n, min_group) >= min_group
    assert 2 * threshold(n, min_group) - n > n / 3


@pytest.mark.parametrize("length", [1, 3, 2**16, 2**17 + 5])
def test_masks_are_aes_256_in_counter_mode(length):
    def stream(key):
        cipher = Cipher(algorithms.AES256(key), modes.CTR((2).to_bytes(16)))
        return np.frombuffer(cipher.encryptor().update(bytes(8 * length)), "<i8")

    first, second, words = b"a" * 32, b"b" * 32, np.arange(length)
    apply_masks(words, plus=[first], minus=[second])
    np.testing.assert_array_equal(words, np.arange(length) + stream(first) - stream(second))


def test_an_agreed_key_is_the_same_for_both_and_serves_one_sum():
    ours, theirs = KeyPair(b"a" * 32), KeyPair(b"b" * 32)
    assert ours.agree(theirs.public, b"1") == theirs.agree(ours.public, b"1")
    assert ours.agree(theirs.public, b"1") != ours.agree(theirs.public, b"2")
    with pytest.raises(Refused, match="known shared secret"):
        ours.agree(bytes(32), b"1")

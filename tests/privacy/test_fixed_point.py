import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tierfed.privacy.fixed_point import MAX_MEMBERS, MAX_WEIGHT, Encoding, ImplausibleSum, OutOfRange

SIZES = [1, 2, 3, 4, 15, 31, 32, 100, 127, 128, 10_000, 10**6, MAX_MEMBERS]


def summed(encoding, vectors, weights):
    words = sum(encoding.encode(vector, weight) for vector, weight in zip(vectors, weights, strict=True))
    return encoding.decode(words, terms=len(vectors))


@given(st.data(), st.sampled_from(SIZES[2:]), st.booleans(), st.integers(0, 20))
def test_the_sum_is_that_of_exact_arithmetic(data, members, statistics, length):
    encoding = Encoding(length, members, statistics)
    weights = [1] * 3 if statistics else data.draw(st.lists(st.integers(0, 2**24), min_size=3, max_size=3))
    bound = encoding.limit / max(1, *weights) / 2
    vectors = data.draw(arrays(np.float64, (3, length), elements=st.floats(-bound, bound)))
    total, weight = summed(encoding, vectors, weights)
    scale = 2**encoding.fraction_bits
    exact = [sum(round(Fraction(value) * scale) for value in column * weights) for column in vectors.T]
    assert weight == sum(weights)
    np.testing.assert_allclose(total, [float(Fraction(value, scale)) for value in exact], rtol=5e-16, atol=0)


@pytest.mark.parametrize("statistics", [False, True])
@pytest.mark.parametrize("members", SIZES)
def test_no_limb_wraps_when_all_members_send_its_extreme(members, statistics):
    shape = Encoding(0, members, statistics)
    powers = 2.0 ** np.arange(-shape.fraction_bits, shape.integer_bits + 1) / MAX_WEIGHT
    vector = np.concatenate([powers, -powers, np.full(20, powers[-1]), np.full(20, -powers[-1])])
    encoding = Encoding(len(vector), members, statistics)
    words = encoding.encode(vector, MAX_WEIGHT)
    assert max(abs(word) for word in words.tolist()) * members < 2**63
    total, weight = encoding.decode(words * members, terms=members)
    assert weight == members * MAX_WEIGHT
    np.testing.assert_array_equal(total, vector * weight)


def test_a_long_float32_vector_with_a_few_huge_values():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(3, 300_001)).astype(np.float32)
    vectors[:, ::70_000] = [[800_000], [-312_500], [4]]
    weights = np.array([10_000_000, 9_999_999, 1])
    total, weight = summed(Encoding(300_001, 32), vectors, weights)
    np.testing.assert_allclose(total / weight, weights @ vectors.astype(float) / weight, rtol=0, atol=1e-9)


def test_statistics_keep_float64_precision_from_tiny_to_huge():
    vectors = np.random.default_rng(0).normal(size=(5, 86)) * 10.0 ** np.arange(-30, 56)
    total, _ = summed(Encoding(86, 32, statistics=True), vectors, [1] * 5)
    np.testing.assert_allclose(total, [math.fsum(column) for column in vectors.T], rtol=1e-15)


def test_huge_statistics_that_cancel_leave_a_small_one_intact():
    total, _ = summed(Encoding(1, 3, statistics=True), np.array([[1e38], [0.1], [-1e38]]), [1] * 3)
    assert total[0] == 0.1


@pytest.mark.parametrize(
    ("value", "weight"),
    [
        *[(value, weight) for value in (np.nan, np.inf, -np.inf) for weight in (0, 1)],
        *[(1.0, weight) for weight in (-1, 0.5, MAX_WEIGHT + 1, np.nan, np.inf)],
        (9e12, 1),
        (-9e5, 10**7),
        (1e308, 1000),
    ],
)
def test_what_does_not_fit_is_refused_not_clipped(value, weight):
    with pytest.raises(OutOfRange):
        Encoding(3, 3).encode(np.array([0, value, 1]), weight)


def test_a_vector_of_the_wrong_shape_is_a_mistake():
    with pytest.raises(ValueError, match="shape"):
        Encoding(3, 3).encode(np.zeros(4), 1)


@pytest.mark.parametrize(
    ("place", "change"),
    [(-1, 1), (-2, -1), (-2, 2**40), (0, 1)],
    ids=["a wrong count", "a negative weight", "too much weight", "a total without weight"],
)
def test_an_implausible_sum_is_rejected(place, change):
    encoding = Encoding(4, 3)
    words = 3 * encoding.encode(np.ones(4), 0)
    words[place] += change
    with pytest.raises(ImplausibleSum):
        encoding.decode(words, terms=3)

"""The noise cannot be seeded, so each statistical check here fails by chance less than once in 10^9 runs."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from tierfed.core.errors import InputError
from tierfed.privacy import noise
from tierfed.privacy.noise import clip_rows, grid, noised, poisson_sample


def assert_count(found, trials, chance):
    assert stats.binom.ppf(1e-13, trials, chance) <= found <= stats.binom.isf(1e-13, trials, chance)


def test_the_noise_is_normal_into_its_tails():
    values, step = noised(np.zeros((2001, 2001), np.float32), 3.0), grid(3.0)
    assert values.dtype == np.float32 and values.shape == (2001, 2001)
    for point in 3 * np.arange(-4.5, 4.6, 0.5) + step / 2:
        assert_count((values < point).sum(), values.size, stats.norm.cdf(point / 3))


def test_values_are_independent_even_within_a_pair():
    values = noised(np.zeros(1 << 20), 1.0)
    for series in (values, np.abs(values) - math.sqrt(2 / math.pi)):
        correlations = np.fft.irfft(np.abs(np.fft.rfft(series)) ** 2)
        assert np.abs(correlations[1:]).max() < 0.02 * correlations[0]


def test_the_tail_has_no_end():
    class Unlucky(noise._Stream):
        zeros = 20

        def words(self, count):
            self.zeros -= 1
            return np.full(count, 0 if self.zeros >= 0 else 1 << 30, np.int32)

    ((_, block),) = Unlucky().normal_blocks(2, 1.0)
    assert 14 < np.hypot(*block) < 16


def test_threads_do_not_repeat_each_other():
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: noised(np.zeros(64), 1.0).tobytes(), range(100)))) == 100


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_neither_a_seed_nor_a_fork_repeats_it():
    script = """
import os, random, numpy
from tierfed.privacy.noise import noised, poisson_sample
noised(numpy.zeros(8), 1.0)
child = os.fork()
random.seed(0), numpy.random.seed(0)
os.write(1, f"{noised(numpy.zeros(8), 1.0).tobytes().hex()} {poisson_sample(99, 0.5).tobytes().hex()} ".encode())
child and os.wait()
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert len(set(output.split())) == 4


@given(std=st.floats(1e-20, 1e20), dtype=st.sampled_from([np.float32, np.float64]))
def test_noised_values_lie_on_a_grid_around_the_input(std, dtype):
    values = (np.linspace(-300, 700, 40_000).reshape(200, 200).T * std).astype(dtype)
    before, released, step = values.copy(), noised(values, std), grid(std)
    assert std / 128 < step <= std / 64 and math.frexp(step)[0] == 0.5
    assert released.dtype == dtype and not (released % step).any() and np.array_equal(values, before)
    added = (released - values).astype(float) / std
    assert abs(added.mean()) < 0.05 and abs(added.std() - 1) < 0.04


@pytest.mark.parametrize("value", [0.0, 0.123456789])
def test_every_input_reaches_the_same_grid_points(value):
    steps = noised(np.full(500_000, value, np.float32), 1.0) / grid(1.0)
    assert set(range(-150, 150)) <= set(steps.tolist())


def test_large_counts_keep_their_precision():
    assert np.abs(noised(np.full(100, 10**12 + 1), 0.01) - (10**12 + 1)).max() < 0.1
    assert noised(np.zeros((0, 3)), 1.0).shape == (0, 3)


def test_rows_are_sampled_independently():
    patterns = np.bincount([(1 << poisson_sample(3, 0.3)).sum() for _ in range(10_000)], minlength=8)
    for pattern, found in enumerate(patterns):
        assert_count(found, 10_000, 0.3 ** pattern.bit_count() * 0.7 ** (3 - pattern.bit_count()))


@given(rows=st.integers(0, 200_000), rate=st.floats(0, 1))
def test_a_sample_is_ordered_distinct_and_of_the_right_size(rows, rate):
    sample = poisson_sample(rows, rate)
    assert sample.dtype == np.int64 and (np.diff(sample, prepend=-1, append=rows) > 0).all()
    assert abs(len(sample) - rows * rate) <= 10 * math.sqrt(rows * rate * (1 - rate)) + 20


@given(
    vectors=arrays(np.float32, (4, 5), elements=st.floats(width=32))
    | arrays(float, (4, 5), elements=st.floats()),
    bound=st.floats(1e-6, 1e6),
)
def test_clipping_keeps_the_direction_and_never_passes_the_bound(vectors, bound):
    clipped = clip_rows(vectors, bound)
    assert clipped.dtype == vectors.dtype
    for before, after in zip(vectors.astype(float), clipped.astype(float), strict=True):
        if not np.isfinite(before).all():
            assert not after.any()
        elif math.hypot(*before) <= bound * (1 - 1e-12):
            assert np.array_equal(before, after)
        else:
            direction = before / np.abs(before).max()
            assert math.hypot(*after) <= bound * (1 + 1e-15)
            np.testing.assert_allclose(after / bound, direction / math.hypot(*direction), atol=1e-6)


@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
def test_bad_settings_are_refused(bad):
    ones = np.ones((1, 1))
    with pytest.raises(InputError):
        poisson_sample(1, bad)
    for call in (noised, clip_rows):
        for setting in (bad, 0.0):
            with pytest.raises(InputError):
                call(ones, setting)

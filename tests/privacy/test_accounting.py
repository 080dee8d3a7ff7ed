import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from tierfed.core.errors import InputError
from tierfed.privacy.accounting import Charge, calibrate, epsilon, merged, shared_noise

DELTA = 1e-5


def analytic(noise, delta):
    """The exact epsilon of one Gaussian release (Balle and Wang 2018)."""

    def excess(eps):
        return ndtr(0.5 / noise - eps * noise) - math.exp(eps + log_ndtr(-0.5 / noise - eps * noise)) - delta

    return brentq(excess, 0, 1e4)


@given(noise=st.floats(0.5, 500), count=st.integers(1, 50), delta=st.sampled_from([1e-5, 1e-9]))
def test_it_is_just_above_the_analytic_gaussian(noise, count, delta):
    exact = analytic(noise / math.sqrt(count), delta)
    assert exact <= epsilon([Charge(noise, count=count)], delta) <= exact * 1.002


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "charges",
    [
        [Charge(1.4, 1 / 16, 160)],
        [Charge(0.7, 0.004, 2000)],
        [Charge(8.0, 0.3, 50)],
        [Charge(1.2, 0.05, 100), Charge(2.0, 0.2, 30), Charge(15.0, 1.0, 3)],
    ],
)
def test_a_second_accountant_agrees(charges):
    from opacus.accountants import PRVAccountant

    other = PRVAccountant()
    other.history = [(charge.noise, charge.rate, charge.count) for charge in charges]
    upper = other.get_epsilon(DELTA, eps_error=0.01)  # Within 0.02 of its own lower bound.
    assert upper - 0.021 <= epsilon(charges, DELTA) <= upper


@pytest.mark.parametrize("target", [0.05, 3, 100])
@pytest.mark.parametrize(("rate", "steps"), [(1.0, 1), (1 / 16, 160), (0.002, 100_000)])
def test_calibrated_noise_is_enough_and_no_more(target, rate, steps):
    def plan(noise):
        return [Charge(noise, rate, steps), Charge(20 * noise, count=2)]

    noise = calibrate(plan, target, DELTA)
    assert epsilon(plan(noise), DELTA) <= target < epsilon(plan(noise * 0.995), DELTA)


@given(noise=st.floats(0.7, 10), rate=st.floats(0.01, 1), count=st.integers(1, 200))
@settings(max_examples=10)
def test_more_releases_and_less_noise_cost_more(noise, rate, count):
    base = epsilon([Charge(noise, rate, count)], DELTA)
    assert epsilon([Charge(noise, rate)] * count, DELTA) == base
    assert epsilon([Charge(noise, rate, 2 * count)], DELTA) > base
    assert epsilon([Charge(noise * 0.9, rate, count)], DELTA) > base


def test_shortcuts_would_understate_epsilon():
    sampled = calibrate(lambda noise: [Charge(noise, 0.1, 100)], 3, DELTA)
    assert epsilon([Charge(sampled, count=10)], DELTA) > 9, "a cohort that the server chose is no secret"
    shuffled = calibrate(lambda noise: [Charge(noise, 0.01, 2000)], 3, DELTA)
    assert epsilon([Charge(shuffled, count=20)], DELTA) > 25, "shuffling guarantees only one use an epoch"
    whole = calibrate(lambda noise: [Charge(noise, count=20)], 3, DELTA)
    assert epsilon([Charge(whole, count=100)], DELTA) > 7, "five edge rounds are five releases"

    def after_half_drop(share):
        return epsilon([Charge(share * math.sqrt(5), count=20)], DELTA)

    assert after_half_drop(whole / math.sqrt(10)) > 4.4
    assert after_half_drop(shared_noise(whole, survivors=6, colluders=1)) == pytest.approx(3, rel=0.005)


def test_the_extremes():
    assert epsilon([], DELTA) == epsilon([Charge(1, rate=0), Charge(1, count=0)], DELTA) == 0
    assert epsilon([Charge(0)], DELTA) == epsilon([Charge(0.02, count=10**6)], DELTA) == math.inf
    assert epsilon([Charge(1e9)], DELTA) < 1e-6
    assert merged([Charge(2, 0.5), Charge(1), Charge(2, 0.5, 3)]) == (Charge(1), Charge(2, 0.5, 4))


@pytest.mark.parametrize(
    "call",
    [
        lambda: Charge(-1),
        lambda: Charge(math.nan),
        lambda: Charge(1, rate=1.5),
        lambda: Charge(1, count=1.5),
        lambda: epsilon([Charge(1)], 0),
        lambda: epsilon([Charge(1)], 1),
        lambda: calibrate(lambda noise: [Charge(noise)], 0, DELTA),
        lambda: calibrate(lambda noise: [Charge(noise)], math.inf, DELTA),
        lambda: calibrate(lambda noise: [Charge(noise), Charge(1)], 1, DELTA),
        lambda: shared_noise(1, survivors=3, colluders=3),
    ],
)
def test_impossible_requests_are_refused(call):
    with pytest.raises(InputError):
        call()

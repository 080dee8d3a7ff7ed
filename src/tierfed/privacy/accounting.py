"""What Gaussian noise buys: epsilon from noise, and noise from epsilon.

Neighbouring data sets differ by adding or removing one unit. The bounds come from dp-accounting's privacy
loss distributions (Doroshenko et al. 2022), which round against us, so any grid gives an upper bound. This
module only chooses a grid that is fine enough to be tight and coarse enough to be quick.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from numbers import Integral

from tierfed.core.errors import InputError

SMALLEST_DELTA = 1e-12
_LEAST_NOISE, _MOST_NOISE = 0.02, 1e8
_MOST_POINTS = 20_000  # In the distribution of one step.


@dataclass(frozen=True, order=True)
class Charge:
    """`count` releases of a sum over a secret Poisson sample taken at `rate`.

    `noise` is the standard deviation of the Gaussian noise over the sum's L2 sensitivity.
    """

    noise: float
    rate: float = 1.0
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.noise < math.inf:
            raise InputError(f"A noise multiplier must be finite and not negative, but it is {self.noise}.")
        if not 0 <= self.rate <= 1:
            raise InputError(f"A sampling rate must be from 0 to 1, but it is {self.rate}.")
        if not isinstance(self.count, Integral) or self.count < 0:
            raise InputError(f"A charge must be made a whole number of times, not {self.count}.")


def merged(charges: Iterable[Charge]) -> tuple[Charge, ...]:
    """One charge for each pair of noise and rate, in a fixed order, without those that cost nothing."""
    counts: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        counts[float(charge.noise), float(charge.rate)] += int(charge.count)
    return tuple(Charge(noise, rate, n) for (noise, rate), n in sorted(counts.items()) if rate and n)


def epsilon(charges: Iterable[Charge], delta: float) -> float:
    """An upper bound on the epsilon of all `charges` together; infinite if one has next to no noise.

    >>> round(epsilon([Charge(noise=1.1, rate=0.01, count=1000)], delta=1e-5), 1)
    1.5
    """
    _check_delta(delta)
    return _epsilon(merged(charges), delta)


def calibrate(plan: Callable[[float], Iterable[Charge]], epsilon: float, delta: float) -> float:
    """The smallest noise multiplier, to 0.3%, that keeps `plan(noise)` within (`epsilon`, `delta`).

    >>> round(calibrate(lambda noise: [Charge(noise, rate=1 / 16, count=160)], 3.0, 1e-5), 1)
    1.4
    """
    from scipy.optimize import brentq

    check_budget(epsilon, delta)
    least, most = math.log(_LEAST_NOISE), math.log(_MOST_NOISE)
    enough: list[float] = []

    @cache
    def excess(log_noise: float) -> float:
        noise = math.exp(log_noise)
        spent = _epsilon(merged(plan(noise)), delta)
        if spent <= epsilon:
            enough.append(noise)
        return math.log(min(max(spent / epsilon, 1e-3), 1e3))

    # The central limit theorem gives a free first guess, which spares the accountant the far-off ones.
    tail = math.sqrt(-2 * math.log(delta))
    variance = (math.sqrt(tail**2 + 2 * epsilon) - tail) ** 2
    guesses = (least + (most - least) * i / 200 for i in range(200))
    here = next((at for at in guesses if _variance(merged(plan(math.exp(at)))) <= variance), 0.0)

    step = 0.2 if excess(here) > 0 else -0.2
    while (there := min(max(here + step, least), most)) != here:
        if (excess(there) > 0) != (excess(here) > 0):
            brentq(excess, here, there, xtol=0.003)
            break
        here, step = there, 2 * step
    if not enough:
        raise InputError(
            f"No amount of noise keeps this plan within epsilon {epsilon:g} at delta {delta:g}. "
            "Raise epsilon or delta, or take fewer steps."
        )
    return min(enough)


def shared_noise(noise: float, *, survivors: int, colluders: int) -> float:
    """Each device's share of `noise` in a masked sum that opens only with at least `survivors` members.

    Colluders can subtract their own shares, so the others' must add up to the whole.
    """
    if not 0 <= colluders < survivors:
        raise InputError(
            f"Noise cannot be shared among {survivors} surviving devices if {colluders} of them collude. "
            "Use larger groups, or tolerate fewer colluders."
        )
    return noise / math.sqrt(survivors - colluders)


def check_budget(epsilon: float, delta: float) -> None:
    """Refuse an (epsilon, delta) that promises nothing or that cannot be checked."""
    if not 0 < epsilon < math.inf:
        raise InputError(f"Epsilon must be a positive number, such as 3, but it is {epsilon}.")
    _check_delta(delta)


def _check_delta(delta: float) -> None:
    if not SMALLEST_DELTA <= delta < 1:
        raise InputError(
            f"Delta must be at least {SMALLEST_DELTA:g} and below 1, but it is {delta}. "
            "Choose one well below 1 / (the number of records or devices), such as 1e-5."
        )


@lru_cache(maxsize=4096)
def _epsilon(charges: tuple[Charge, ...], delta: float) -> float:
    if not charges:
        return 0.0
    if charges[0].noise < _LEAST_NOISE / 2:
        return math.inf
    # Unsampled Gaussians compose exactly into one.
    precision = sum(charge.count / charge.noise**2 for charge in charges if charge.rate == 1)
    charges = tuple(charge for charge in charges if charge.rate < 1)
    charges += (Charge(precision**-0.5),) if precision else ()
    steps, variance = sum(charge.count for charge in charges), _variance(charges)
    # Each composition by Fourier transform can misplace about one rounding error of probability.
    delta -= steps * 2.0**-52
    if delta <= 0 or variance > 1e7:
        return math.inf

    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    log_tail = math.log(1e-4 * delta / steps)  # What is cut off counts towards delta.
    # A grid of this width adds width^2 / 6 to the variance of each step's loss: a thousandth in all.
    width = min(0.08 * math.sqrt(variance / steps), 0.01 * math.sqrt(variance))
    widest = max(_largest_loss(charge, math.sqrt(-2 * log_tail)) for charge in charges)
    width = max(width, widest / _MOST_POINTS, 1e-9)
    losses = (
        from_gaussian_mechanism(
            charge.noise,
            sampling_prob=charge.rate,
            value_discretization_interval=width,
            log_mass_truncation_bound=log_tail,
        ).self_compose(charge.count)
        for charge in charges
    )
    return float(reduce(lambda a, b: a.compose(b), losses).get_epsilon_for_delta(delta))


def _variance(charges: Iterable[Charge]) -> float:
    """Roughly the variance of the privacy loss. It steers the search and the grid, never the bound."""
    total = 0.0
    for charge in charges:
        precision = max(charge.noise, 1e-9) ** -2
        small_losses = charge.rate**2 * math.expm1(min(precision, 500))
        large_losses = charge.rate * (precision + (1 - charge.rate) * precision**2 / 4)
        total += charge.count * min(small_losses, large_losses)
    return total


def _largest_loss(charge: Charge, deviations: float) -> float:
    unsampled = deviations / charge.noise + 0.5 / charge.noise**2
    return math.log1p(charge.rate * math.expm1(unsampled)) if unsampled < 500 else unsampled

"""The 23 numbers that describe one task on one host. All are known when the task arrives.

The first twenty are those that FLOM names (Wu and Li 2022, since retracted). It leaves three unnamed.
Stored models depend on their order and scale, so a change needs a new scorer in `learn`.
"""

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.placement.pool import Pool
from tierfed.placement.records import CATEGORIES, FOLD, LOAD, MEASURES

FEATURES = (
    "cpu_capacity",
    "memory_capacity",
    *(f"{name}_used" for name in MEASURES),
    *(f"{name}_request" for name in CATEGORIES),
    *(f"{name}_request_to_free" for name in CATEGORIES),
    *(f"{name}_free_to_pool" for name in CATEGORIES),
    "cpu_allocated",
    "memory_allocated",
    "load_above_pool",
)
_FULLEST = np.float32(0.95)  # So that ratios to what is free stay finite.
_MOST_SHARE = np.float32(2)
_REQUEST_UNITS = np.array([0.25, 0.25, 1, 1])


def features(pool: Pool, request: Floats) -> Floats:
    """[feature, host]. Nothing in it depends on the order of the hosts, or grows with their number."""
    count = pool.shares.shape[1]
    x, asked = np.empty((len(FEATURES), count), np.float32), request[: len(CATEGORIES), None]
    shares = np.minimum(pool.shares, _MOST_SHARE)
    by_resource = FOLD @ shares
    free, load = 1 - np.minimum(by_resource, _FULLEST), LOAD @ by_resource
    wanted, spare = asked.astype(np.float32) * pool.per_unit, free * pool.sizes
    np.log(pool.sizes[:2], out=x[:2])
    np.multiply(shares, 2, out=x[2:8])
    x[8:12] = np.log1p(asked / _REQUEST_UNITS[:, None]) / 2
    x[12:16] = 3 * wanted / (wanted + free)
    x[16:20] = np.log(spare * (count / spare.sum(axis=1, keepdims=True))) / 2
    x[20:22] = pool.allocated[:2] * pool.per_unit[:2] / 2
    x[22] = 8 * (load - load.sum() / count)
    return x

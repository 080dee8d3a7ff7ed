"""Shamir's secret sharing of 32-byte secrets. Holders are numbered from 1."""

import secrets
from collections.abc import Sequence
from math import prod

PRIME = 2**256 - 189
SIZE = 32


def new_secret() -> bytes:
    return secrets.randbelow(PRIME).to_bytes(SIZE)


def split(secret: bytes, holders: Sequence[int], threshold: int) -> list[bytes]:
    """A share for each holder. Any `threshold` of them give the secret, and fewer say nothing of it."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)] + [int.from_bytes(secret)]
    shares = []
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = value * holder + coefficient
        shares.append((value % PRIME).to_bytes(SIZE))
    return shares


def lagrange_weights(holders: Sequence[int]) -> list[int]:
    """What `combine` needs to know of the holders. It serves every secret that they hold."""
    weights = []
    for holder in holders:
        others = [other for other in holders if other != holder]
        weights.append(prod(others) * pow(prod(other - holder for other in others), -1, PRIME) % PRIME)
    return weights


def combine(shares: Sequence[bytes], weights: Sequence[int]) -> bytes:
    terms = (int.from_bytes(share) * weight for share, weight in zip(shares, weights, strict=True))
    return (sum(terms) % PRIME).to_bytes(SIZE)

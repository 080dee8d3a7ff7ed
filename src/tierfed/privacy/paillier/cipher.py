"""Paillier's cryptosystem with g = n + 1, on GMP.

Encryption follows Damgård, Jurik and Nielsen, "A generalization of Paillier's public-key system with
applications to electronic voting" (2010): the blinding factor is a fixed n-th power raised to a random
exponent of half the key's length, so it can be multiplied together from a table.
"""

import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Self, TypeAlias

import gmpy2
from gmpy2 import mpz

from tierfed.core.errors import InputError

Big: TypeAlias = Any  # An int or a gmpy2.mpz.

DEFAULT_BITS = 3072
MIN_BITS = 2048
MAX_BITS = 8192


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class PublicKey:
    """The modulus, and `base`, an n-th power modulo n**2."""

    n: Big
    base: Big

    @cached_property
    def square(self) -> Big:
        return mpz(self.n) ** 2

    def encrypt(self, plaintexts: Sequence[Big]) -> list[Big]:
        """Encrypt integers modulo n."""
        n, square, table = mpz(self.n), self.square, _table(self)
        ciphertexts = []
        for plaintext in plaintexts:
            product = 1 + plaintext % n * n
            for row, digit in zip(table, secrets.token_bytes(len(table)), strict=True):
                product = product * row[digit] % square
            ciphertexts.append(product)
        return ciphertexts

    def add(self, left: Sequence[Big], right: Sequence[Big]) -> list[Big]:
        """Ciphertexts of the sums of two lists' plaintexts."""
        return [a * b % self.square for a, b in zip(left, right, strict=True)]


@lru_cache(maxsize=2)
def _table(key: PublicKey) -> list[list[Big]]:
    """Row i holds base ** (digit * 256**i) for every byte."""
    table, power = [], mpz(key.base)
    for _ in range(-(-key.n.bit_length() // 16)):
        row = [mpz(1)]
        for _ in range(256):
            row.append(row[-1] * power % key.square)
        power = row.pop()
        table.append(row)
    return table


@dataclass(frozen=True)
class PrivateKey:
    p: Big = field(repr=False)
    q: Big = field(repr=False)
    public: PublicKey

    @classmethod
    def generate(cls, bits: int = DEFAULT_BITS) -> Self:
        if not MIN_BITS <= bits <= MAX_BITS or bits % 2:
            raise InputError(f"A Paillier key takes an even number of bits from {MIN_BITS} to {MAX_BITS}.")
        p = q = _prime(bits // 2)
        while gmpy2.gcd(p - 1, q - 1) != 2:
            q = _prime(bits // 2)
        return cls.from_primes(p, q)

    @classmethod
    def from_primes(cls, p: Big, q: Big) -> Self:
        n = mpz(p) * q
        root = mpz(secrets.randbelow(int(n)))
        return cls(mpz(p), mpz(q), PublicKey(n, gmpy2.powmod(-root * root % n, n, n * n)))

    def decrypt(self, ciphertexts: Sequence[Big]) -> list[Big]:
        """Decrypt modulo each prime, and join the halves by the Chinese remainder theorem."""
        p, q = self.p, self.q
        p_inverse, q_inverse = gmpy2.invert(p, q), gmpy2.invert(q, p)

        def one(ciphertext: Big) -> Big:
            # c ** (p - 1) = 1 - m * q * p modulo p**2. The exponent is secret, hence `powmod_sec`.
            modulo_p = (1 - gmpy2.powmod_sec(ciphertext, p - 1, p * p)) // p * q_inverse % p
            modulo_q = (1 - gmpy2.powmod_sec(ciphertext, q - 1, q * q)) // q * p_inverse % q
            return modulo_p + (modulo_q - modulo_p) * p_inverse % q * p

        return _on_all_cores(one, ciphertexts)


def _prime(bits: int) -> Big:
    """A random prime that is 3 modulo 4. Its two top bits are set, so a product has its full length."""
    while True:
        candidate = mpz(secrets.randbits(bits) | 3 << (bits - 2) | 3)
        if gmpy2.is_prime(candidate, 40):
            return candidate


def _on_all_cores(function: Callable[[Big], Big], items: Sequence[Big]) -> list[Big]:
    def release_gil() -> None:
        gmpy2.get_context().allow_release_gil = True

    with ThreadPoolExecutor(cores(), initializer=release_gil) as pool:
        return list(pool.map(function, items))

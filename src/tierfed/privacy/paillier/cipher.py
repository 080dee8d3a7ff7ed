"""Paillier's cryptosystem with g = n + 1, on GMP."""

import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import gmpy2
from gmpy2 import mpz

from tierfed.core.errors import InputError
from tierfed.privacy.cores import cores
from tierfed.privacy.paillier.blinding import Big, blinders

DEFAULT_BITS = 3072
MIN_BITS = 2048
MAX_BITS = 8192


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
        n, factors = self.n, blinders(self.n, self.base, len(plaintexts), processes=cores())
        return [(1 + m % n * n) * factor % self.square for m, factor in zip(plaintexts, factors, strict=True)]

    def add(self, left: Sequence[Big], right: Sequence[Big]) -> list[Big]:
        """Ciphertexts of the sums of two lists' plaintexts."""
        return [a * b % self.square for a, b in zip(left, right, strict=True)]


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

    def to_bytes(self) -> bytes:
        """The secret key, for a private file."""
        return " ".join(f"{number:x}" for number in (1, self.p, self.q, self.public.base)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        version, p, q, base = (mpz(word, 16) for word in data.decode().split())
        if version != 1:
            raise InputError("The stored Paillier key is from a newer release. Upgrade tierfed.")
        return cls(p, q, PublicKey(p * q, base))

    def decrypt(self, ciphertexts: Sequence[Big]) -> list[Big]:
        """Decrypt modulo each prime, and join the halves by the Chinese remainder theorem."""
        p, q = self.p, self.q
        p_inverse, q_inverse = gmpy2.invert(p, q), gmpy2.invert(q, p)

        def one(ciphertext: Big) -> Big:
            # c ** (p - 1) = 1 - m * q * p modulo p**2. The exponent is secret, hence `powmod_sec`.
            modulo_p = (1 - gmpy2.powmod_sec(ciphertext, p - 1, p * p)) // p * q_inverse % p
            modulo_q = (1 - gmpy2.powmod_sec(ciphertext, q - 1, q * q)) // q * p_inverse % q
            return modulo_p + (modulo_q - modulo_p) * p_inverse % q * p

        with ThreadPoolExecutor(cores(), initializer=_release_gil) as pool:
            return list(pool.map(one, ciphertexts))


def _prime(bits: int) -> Big:
    """A random prime that is 3 modulo 4. Its two top bits are set, so a product has its full length."""
    while True:
        candidate = mpz(secrets.randbits(bits) | 3 << (bits - 2) | 3)
        if gmpy2.is_prime(candidate, 40):
            return candidate


def _release_gil() -> None:
    gmpy2.get_context().allow_release_gil = True

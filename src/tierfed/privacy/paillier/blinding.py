"""Random n-th powers modulo n**2, which are nearly all the cost of encryption.

Damgård, Jurik and Nielsen (2010) raise one fixed n-th power to a random exponent of half the key's length,
so the result can be multiplied together from a table. Each entry is kept as a * (1 + t * n) with a and t
below n: the a's multiply at half the size, and the t's simply add.

Those multiplications are too short for threads to share the interpreter, so a long job gets helper
processes. They run this file alone, and are told only the public key.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Any, TypeAlias

import gmpy2
from gmpy2 import mpz

Big: TypeAlias = Any  # An int or a gmpy2.mpz.

# A helper must build its own table, which takes as long as making about this many blinders.
HELPER_START = 1000


def blinders(n: Big, base: Big, count: int, *, processes: int = 1) -> list[Big]:
    """`count` fresh blinders. The share of a helper that cannot run is made here."""
    helpers = min(processes - 1, count // (2 * HELPER_START))
    if helpers < 1:
        return [_raise(n, base, os.urandom(exponent_size(n))) for _ in range(count)]
    each = (count - HELPER_START) // (helpers + 1)
    with ExitStack() as stack:
        started = []
        with suppress(OSError):
            for _ in range(helpers):
                started.append(stack.enter_context(_start_helper(n, base, each)))
                stack.callback(started[-1].kill)
        made = blinders(n, base, count - len(started) * each)
        for helper in started:
            lines = helper.communicate()[0].splitlines()[-each:]
            made += [mpz(line, 16) for line in lines] if helper.returncode == 0 else blinders(n, base, each)
    return made


def exponent_size(n: Big) -> int:
    """In bytes."""
    return -(-int(n.bit_length()) // 16)


def _raise(n: Big, base: Big, exponent: bytes) -> Big:
    """base ** exponent modulo n**2, for a little-endian exponent."""
    square, product, offset = mpz(n) ** 2, mpz(1), mpz(0)
    for row, digit in zip(_table(n, base), exponent, strict=True):
        a, t = row[digit]
        product = product * a % square
        offset += t
    return (product + product * offset % n * n) % square


@lru_cache(maxsize=2)
def _table(n: Big, base: Big) -> list[list[tuple[Big, Big]]]:
    """Row i holds (a, t) for base ** (digit * 256**i), for every byte."""
    square, step, table = mpz(n) ** 2, mpz(base), []
    for _ in range(exponent_size(n)):
        power, inverse, step_inverse, row = mpz(1), mpz(1), gmpy2.invert(step, n), []
        for _ in range(256):
            high, a = divmod(power, n)
            row.append((a, high * inverse % n))
            power, inverse = power * step % square, inverse * step_inverse % n
        table.append(row)
        step = power
    return table


def _start_helper(n: Big, base: Big, count: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", __file__, *(f"{int(number):x}" for number in (n, base, count))]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )


if __name__ == "__main__":
    _n, _base, _count = (mpz(argument, 16) for argument in sys.argv[1:])
    print("\n".join(blinder.digits(16) for blinder in blinders(_n, _base, int(_count))))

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
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeAlias

import gmpy2
from gmpy2 import mpz

Big: TypeAlias = Any  # An int or a gmpy2.mpz.

# A helper must build its own table, which takes as long as making about this many blinders.
HELPER_START = 1000


def blinders(n: Big, base: Big, count: int, *, processes: int = 1) -> list[Big]:
    helpers = min(processes - 1, count // (2 * HELPER_START))
    if helpers < 1:
        return [_raise(n, base, os.urandom(exponent_size(n))) for _ in range(count)]
    each = (count - HELPER_START) // (helpers + 1)
    with ThreadPoolExecutor(helpers) as pool:
        jobs = [pool.submit(_from_helper, n, base, each) for _ in range(helpers)]
        made = blinders(n, base, count - helpers * each)
        made += [blinder for job in jobs for blinder in job.result()]
    return made + blinders(n, base, count - len(made))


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


def _from_helper(n: Big, base: Big, count: int) -> list[Big]:
    """Nothing if no helper can run here, and then the caller makes them itself."""
    command = [sys.executable, "-P", __file__, f"{int(n):x}", f"{int(base):x}", f"{count:x}"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return [mpz(line, 16) for line in done.stdout.splitlines()[-count:]]
    except (OSError, ValueError, subprocess.CalledProcessError):
        return []


if __name__ == "__main__":
    _n, _base, _count = (mpz(argument, 16) for argument in sys.argv[1:])
    print("\n".join(blinder.digits(16) for blinder in blinders(_n, _base, int(_count))))

"""Many words in each plaintext, and ciphertexts as bytes.

The words are the signed digits of the plaintext in base 2**64. The encoding keeps the sum of each within 64
bits, so none can carry into the next.
"""

from collections.abc import Sequence

import numpy as np
from gmpy2 import mpz

from tierfed.privacy.fixed_point import ImplausibleSum, Words
from tierfed.privacy.paillier.blinding import Big
from tierfed.privacy.paillier.cipher import PublicKey
from tierfed.privacy.wire import require

_SIGN = np.int64(-(2**63))


def slots(key: PublicKey) -> int:
    return int(key.n.bit_length() - 1) // 64


def ciphertext_size(key: PublicKey) -> int:
    return -(-int(key.square.bit_length()) // 8)


def packed_size(key: PublicKey, words: int) -> int:
    """The bytes of ciphertext that hold so many words."""
    return ciphertext_size(key) * -(-words // slots(key))


def _offset(key: PublicKey) -> Big:
    """2**63 in every slot, which turns signed digits into the unsigned ones that bytes hold."""
    return mpz.from_bytes((2**63).to_bytes(8, "little") * slots(key), "little")


def pack(key: PublicKey, words: Words) -> list[Big]:
    rows = np.pad(words, (0, -len(words) % slots(key))).reshape(-1, slots(key))
    offset = _offset(key)
    return [mpz.from_bytes(row.tobytes(), "little") - offset for row in (rows ^ _SIGN).astype("<i8")]


def unpack(key: PublicKey, plaintexts: Sequence[Big], count: int) -> Words:
    offset, size = _offset(key), 8 * slots(key)
    try:
        data = b"".join(((plaintext + offset) % key.n).to_bytes(size, "little") for plaintext in plaintexts)
    except OverflowError:
        raise ImplausibleSum("The sum is garbled: a device or an edge sent a wrong ciphertext.") from None
    words: Words = np.frombuffer(data, "<i8")[:count] ^ _SIGN
    return words


def write(key: PublicKey, ciphertexts: Sequence[Big]) -> bytes:
    size = ciphertext_size(key)
    return b"".join(ciphertext.to_bytes(size) for ciphertext in ciphertexts)


def read(key: PublicKey, data: bytes, words: int) -> list[Big]:
    """The ciphertexts of `words` packed words. Raises `Refused`."""
    size = ciphertext_size(key)
    require(len(data) == packed_size(key, words), "The ciphertexts have the wrong length.")
    ciphertexts = [mpz.from_bytes(data[start : start + size]) for start in range(0, len(data), size)]
    valid = all(ciphertext < key.square and ciphertext % key.n for ciphertext in ciphertexts)
    require(valid, "A ciphertext is outside the key's range.")
    return ciphertexts

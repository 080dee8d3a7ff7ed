"""Values encrypted and decrypted a second, against python-paillier with the same key.

    python benchmarks/paillier.py [--peer PYTHON]

tierfed's times run from floats to a signed upload, and from an edge's sum back to floats, with room for the
carries of 100 devices. PYTHON needs `phe` and `gmpy2`; the default is this one.
"""

import argparse
import json
import random
import subprocess
import sys
import time

DEVICES = 100
SHORT, LONG, PEER_VALUES = 10_000, 200_000, 150


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start


def run_peer():
    """Runs in the peer's Python."""
    import phe

    if not phe.util.HAVE_GMP:
        sys.exit("python-paillier needs gmpy2 for a fair comparison.")
    p, q = json.load(sys.stdin)
    public = phe.PaillierPublicKey(p * q)
    private = phe.PaillierPrivateKey(public, p, q)
    values = [random.gauss(0, 1) for _ in range(PEER_VALUES)]
    ciphertexts, encrypting = timed(lambda: [public.encrypt(value) for value in values])
    _, decrypting = timed(lambda: [private.decrypt(ciphertext) for ciphertext in ciphertexts])
    print(json.dumps([PEER_VALUES / encrypting, PEER_VALUES / decrypting]))


def peer_rates(python, key):
    primes = json.dumps([int(key.p), int(key.q)])
    return json.loads(subprocess.check_output([python, __file__, "--inside"], input=primes, text=True))


def time_tierfed(key, length):
    """The seconds that each of three devices takes, those that the cloud takes, and the largest error."""
    import numpy as np
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    from tierfed.privacy import paillier

    root, identity = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    certificate = paillier.Certificate.issue(key.public, root).to_bytes()
    terms = paillier.Terms(b"benchmark", certificate, DEVICES, 3, length, False)
    edge = paillier.Edge(terms, range(3), dict.fromkeys(range(3), identity.public_key()))
    vectors, encrypting = np.random.default_rng(0).normal(size=(3, length)), []
    for device, vector in enumerate(vectors):
        upload, seconds = timed(
            paillier.encrypt_upload, terms, device, identity, vector, 1, root=root.public_key()
        )
        edge.receive(upload)
        encrypting.append(seconds)
    partial, decrypting = timed(paillier.open_total, key, terms, [edge.close()])
    return encrypting, decrypting, abs(partial.mean - vectors.mean(axis=0)).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", default=sys.executable, metavar="PYTHON", help="a Python that has phe")
    parser.add_argument("--bits", type=int, nargs="+", default=[2048, 3072], help="key sizes")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        run_peer()
        return
    from tierfed.privacy.paillier import PrivateKey

    print("bits  system            values  encrypted/s   ratio  decrypted/s   ratio  largest error")
    for bits in arguments.bits:
        key = PrivateKey.generate(bits)
        peer = peer_rates(arguments.peer, key)
        print(f"{bits}  python-paillier  {PEER_VALUES:7,}  {peer[0]:11,.0f}  {'':6}  {peer[1]:11,.0f}")
        _, table = timed(key.public.encrypt, [0])
        for length in (SHORT, LONG):
            encrypting, decrypting, error = time_tierfed(key, length)
            rates = zip((length / sorted(encrypting)[1], length / decrypting), peer, strict=True)
            cells = "  ".join(f"{ours:11,.0f}  {ours / theirs:5.0f}x" for ours, theirs in rates)
            print(f"{bits}  tierfed          {length:7,}  {cells}  {error:13.1e}", flush=True)
        print(f"{bits}  tierfed's table, built once for each key: {table:.2f} s")


if __name__ == "__main__":
    main()

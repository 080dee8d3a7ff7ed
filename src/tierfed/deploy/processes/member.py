"""One process of the engine. It reads its part from standard input, and ends when that closes."""

import json
import os
import sys
import threading
from pathlib import Path

from tierfed.core.errors import TierfedError


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)  # As abrupt as a crash, which every role is made to bear.


def play(
    role: str, home: str, code: str | None = None, edge: str | None = None, code_names: tuple[str, ...] = ()
) -> None:
    if role == "device":
        from tierfed.core.policy import Policy
        from tierfed.deploy.device.holdings import DealtShard
        from tierfed.deploy.device.running import run_device

        # These devices hold the user's own data, and run the user's own job.
        policy = Policy(
            allow=("plain", "paillier", "activations", "labels"), imports=code_names, step_seconds=3600
        )
        shard = DealtShard(Path(home).with_suffix(".rows"))
        run_device(
            home, code, shard, policy, lambda text: print(text, file=sys.stderr, flush=True), edge=edge
        )
        return
    from tierfed.deploy.jobs.servers import cloud_server, edge_server

    server = cloud_server(home, port=0) if role == "cloud" else edge_server(home, code, port=0)
    server.run(lambda: print("ready", flush=True))


if __name__ == "__main__":
    part = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        play(**part)
    except TierfedError as error:
        sys.exit(str(error))

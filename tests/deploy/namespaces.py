"""Two network namespaces joined by a cable that can lose packets. The machine's own network is not touched."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

NEAR, FAR = "10.77.0.1", "10.77.0.2"


def missing():
    """Why namespaces cannot be made here, if they cannot."""
    if sys.platform != "linux" or os.geteuid():
        return "network namespaces need root on Linux"
    if not (shutil.which("ip") and shutil.which("nft")):
        return "network namespaces need the packages iproute2 and nftables"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "this container may not make network namespaces"
    return None


def _ip(text):
    subprocess.run(["ip", *text.split()], check=True)


def _enter(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")


class Cable(contextlib.ExitStack):
    """Inside the block, this thread and what it starts are at the near end. `far` goes before a command."""

    def __enter__(self):
        near, far = self._ends = [f"tierfed-{secrets.token_hex(4)}" for _ in range(2)]
        self.far = ("ip", "netns", "exec", far)
        with contextlib.ExitStack() as stack:
            for name in self._ends:
                _ip(f"netns add {name}")
                stack.callback(_ip, f"netns delete {name}")
            _ip(f"-n {near} link add name cable type veth peer name cable netns {far}")
            for name, address in ((near, NEAR), (far, FAR)):
                _ip(f"-n {name} address add {address}/24 dev cable")
                _ip(f"-n {name} link set cable up")
                _ip(f"-n {name} link set lo up")
            stack.callback(_enter, stack.enter_context(Path("/proc/thread-self/ns/net").open()))
            _enter(stack.enter_context(Path("/run/netns", near).open()))
            self.push(stack.pop_all())
        return self

    def lose(self, percent):
        """Drop that share of packets, in each direction."""
        share = "" if percent == 100 else f"numgen random mod 100 < {percent}"
        rule = f'iifname "cable" {share} drop;' if percent else ""
        rules = f"flush ruleset\ntable inet faults {{ chain in {{ type filter hook input priority 0; {rule} }}\n}}\n"
        for name in self._ends:
            subprocess.run(
                ["ip", "netns", "exec", name, "nft", "-f", "-"], input=rules, text=True, check=True
            )

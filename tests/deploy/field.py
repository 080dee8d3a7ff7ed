"""A real federation on free loopback ports, with servers in threads or in processes.

with Field(tmp_path, cloud=[CLOUD], edge=[EDGE]) as field:
    north = field.edge(position=(60, 10))
    device = field.device(position=(59, 10))
    north.kill()
    north.start()
"""

import contextlib
import itertools
import subprocess
import sys
import threading

from tierfed.deploy.members.founding import init
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.members.serving import cloud_server, edge_server
from tierfed.deploy.trust.keyring import Keyring

COMMAND = [sys.executable, "-m", "tierfed"]


class InThread:
    def __init__(self, folder, make):
        self.folder, self._make = folder, make
        self.start()

    def start(self):
        self.server, ready = self._make(), threading.Event()
        self.id, self.address = self.server.id, self.server.address
        self._thread = threading.Thread(target=self.server.run, args=(ready.set,), daemon=True)
        self._thread.start()
        assert ready.wait(60)

    def kill(self):
        self.server.stop()
        self._thread.join()


class InProcess:
    """The real command, so it serves the product's own extensions. `kill` is kill -9."""

    def __init__(self, folder, *arguments):
        self.folder, self._arguments = folder, [*map(str, arguments), "--port", "0"]
        self.start()

    def start(self):
        self.process = subprocess.Popen([*COMMAND, *self._arguments], stdout=subprocess.PIPE, text=True)
        line = self.process.stdout.readline()
        assert "listening at" in line, line
        self.id, self.address = Keyring(self.folder).id, line.split()[-1]

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


class Field(contextlib.ExitStack):
    def __init__(self, folder, *, cloud=(), edge=(), processes=False):
        super().__init__()
        self.base, self.folder = folder, folder / "federation"
        self._edge, self._processes, self._numbers = edge, processes, itertools.count()
        init(self.folder)
        if processes:
            self.cloud = InProcess(self.folder / "cloud", "cloud", "--federation", self.folder)
        else:
            self.cloud = InThread(
                self.folder / "cloud",
                lambda: cloud_server(self.folder, port=0, extensions=cloud, edge_extensions=edge),
            )
        self.callback(self.cloud.kill)
        self.operator = self.enter_context(Operator(self.folder))

    def home(self):
        return self.base / f"member-{next(self._numbers)}"

    def edge(self, position=None, name=None):
        (code,), home = self.operator.invite(edge=True, name=name), self.home()
        if self._processes:
            where = ["--position={},{}".format(*position)] if position else []
            edge = InProcess(home, "edge", code, "--home", home, *where)
        else:
            edge = InThread(
                home, lambda: edge_server(home, code, port=0, position=position, extensions=self._edge)
            )
        self.callback(edge.kill)
        return edge

    def device(self, position=None, name=None, **options):
        """An enrolled device that has not joined yet."""
        (code,) = self.operator.invite(name=name)
        return self.enter_context(Membership(self.home(), code, position, **options))

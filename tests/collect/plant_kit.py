"""A real broker, a real OPC UA server and collectors, all on loopback."""

import asyncio
import contextlib
import datetime
import getpass
import ipaddress
import json
import queue
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

from asyncua import Server, ua
from asyncua.crypto.permission_rules import User, UserRole
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from paho.mqtt import client as paho
from programs import free_port, program, wait_for_port

from tierfed.api.collecting import collect

START = 1_700_000_000
PASSWORD = "correct horse"


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return found


def query(store, text):
    with contextlib.closing(sqlite3.connect(store, timeout=60)) as db:
        return db.execute(text).fetchall()


def counts(store):
    return dict(query(store, "SELECT name, count FROM counts"))


def certificate(folder, name):
    """Self-signed, for 127.0.0.1. Returns its file and its key's."""
    key, today = rsa.generate_private_key(65537, 2048), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    names = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.UniformResourceIdentifier(f"urn:{name}")]
    span = today - datetime.timedelta(1), today + datetime.timedelta(1)
    made = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *span)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, files = serialization.Encoding.PEM, (folder / f"{name}.pem", folder / f"{name}-key.pem")
    files[0].write_bytes(made.public_bytes(pem))
    files[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return files


class Broker(contextlib.ExitStack):
    def __init__(self, folder, *more):
        """`more` are lines of its configuration."""
        super().__init__()
        self.port, self._file = free_port(), folder / "mosquitto.conf"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        lines = [f"user {getpass.getuser()}", "per_listener_settings true", "max_queued_messages 1000000"]
        self._file.write_text(
            "\n".join([*lines, f"listener {self.port} 127.0.0.1", "allow_anonymous true", *more])
        )
        self.start()
        self.callback(self.kill)

    def start(self):
        self.process = subprocess.Popen([program("mosquitto"), "-c", self._file], stderr=subprocess.DEVNULL)
        wait_for_port(self.port, self.process)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self):
        client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        client.max_inflight_messages_set(20)
        client.reconnect_delay_set(0.1, 0.1)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        self.callback(client.loop_stop)
        self.callback(client.disconnect)
        until(client.is_connected)
        return client

    def listen(self, topic):
        """A queue of (topic, parsed payload)."""
        heard, client, ready = queue.Queue(), self.client(), threading.Event()
        client.on_message = lambda _, __, message: heard.put((message.topic, json.loads(message.payload)))
        client.on_subscribe = lambda *_: ready.set()
        client.subscribe(topic, 1)
        assert ready.wait(60)
        return heard


def publish(client, topic, *payloads, **options):
    texts = [p if isinstance(p, bytes | str) else json.dumps(p) for p in payloads]
    for sent in [client.publish(topic, text, qos=1, **options) for text in texts]:
        until(sent.is_published)


class Plc(contextlib.ExitStack):
    """Has `heat`, with a history, and `speed`. With `secured` it takes only that channel, and one user."""

    def __init__(self, secured=None):
        super().__init__()
        self.url, self._secured, self._loop = (
            f"opc.tcp://127.0.0.1:{free_port()}/",
            secured,
            asyncio.new_event_loop(),
        )
        ended = asyncio.Event()

        def serve():
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(ended.wait())

        (thread := threading.Thread(target=serve, daemon=True)).start()
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, ended.set)
        self.do(self._start())
        self.callback(lambda: self.do(self.server.stop()))

    def do(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(120)

    def get_user(self, server, username=None, password=None, certificate=None):
        return User(UserRole.User) if not self._secured or (username, password) == ("ada", PASSWORD) else None

    async def _start(self):
        self.server = server = Server(user_manager=self)
        await server.init()
        server.set_endpoint(self.url)
        server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        if self._secured:
            server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
            await server.load_certificate(self._secured[0])
            await server.load_private_key(self._secured[1])
        space = await server.register_namespace("urn:press")
        self.nodes = {
            name: await server.nodes.objects.add_variable(ua.NodeId(name, space), name, 0.0)
            for name in ("heat", "speed")
        }
        await server.start()
        await server.historize_node_data_change(self.nodes["heat"], period=None)

    def write(self, name, value, status=ua.StatusCodes.Good):
        moment = datetime.datetime.now(datetime.UTC)
        sample = ua.DataValue(ua.Variant(float(value)), ua.StatusCode(status), SourceTimestamp=moment)
        self.do(self.server.write_attribute_value(self.nodes[name].nodeid, sample))


@contextlib.contextmanager
def collecting(sources=1, **options):
    """A collector in a thread. Gives what it has said."""
    said, stop, outcome = [], threading.Event(), Future()

    def work():
        try:
            outcome.set_result(collect(stop=stop, say=said.append, **options))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        until(lambda: outcome.done() or sum("Collecting from" in text for text in said) >= sources)
        if outcome.done():
            outcome.result()
        yield said
    finally:
        stop.set()
        outcome.result(120)


@contextlib.contextmanager
def collector_process(*arguments):
    """The real command, which ends by kill -9."""
    command = [sys.executable, "-m", "tierfed", "collect", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Collecting from" in line for line in process.stderr)
            yield process
        finally:
            process.kill()

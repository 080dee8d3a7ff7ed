"""Membership when a fresh instance takes each request, and is thrown away with all its tasks after it."""

import asyncio
import contextlib
import json
import os
import time

import pytest
import services
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from deploy import probes
from deploy.field import InThread
from deploy.probes import eventually, send
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tierfed.deploy.members import cloud, edge, node
from tierfed.deploy.members.assembly import assemble
from tierfed.deploy.members.enrolment import enrol
from tierfed.deploy.members.founding import init
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.members.replays import SharedReplays
from tierfed.deploy.members.tidings import Tidings
from tierfed.deploy.net import errors
from tierfed.deploy.net.listening import address_of, listen
from tierfed.deploy.net.server import Server
from tierfed.deploy.storage.urls import Space, Stores
from tierfed.deploy.trust import tls
from tierfed.deploy.trust.keyring import Keyring
from tierfed.deploy.trust.secret import SecretKeyring, pack
from tierfed.privacy.wire import Refused
from tierfed.protocol.clusters import Directory
from tierfed.protocol.credentials import LIFETIME, Role
from tierfed.protocol.signing import WINDOW

ROME, OSLO = (41.9, 12.5), (59.91, 10.75)


class Fleeting(contextlib.ExitStack):
    def __init__(self, folder, stores):
        super().__init__()
        self.base, self.stores, listener = folder, stores, listen("127.0.0.1", 0)
        init(folder / "federation", address_of("127.0.0.1", listener), stores)
        self.cloud = self._serve(folder / "federation/cloud", listener)
        self.operator = self.enter_context(Operator(folder / "federation"))

    def _serve(self, folder, listener, position=None):
        keys, address = pack(folder), address_of("127.0.0.1", listener)

        def instance():
            routes = {"extensions": [probes.CLOUD], "edge_extensions": [probes.EDGE]}
            return assemble(SecretKeyring(keys), self.stores, address, position, **routes)

        async def app(scope, receive, send):
            parts = instance()
            try:
                await parts.app(scope, receive, send)
            finally:
                await parts.close()

        @contextlib.asynccontextmanager
        async def life():
            await (parts := instance()).edge.start_report()
            await parts.close()
            yield

        @contextlib.contextmanager
        def opened():
            yield (parts := instance())
            asyncio.run(parts.close())

        first = Keyring(folder)
        server = InThread(folder, lambda: Server(app, listener, address, first.server_context(), life, first))
        server.opened = opened
        self.callback(server.kill)
        return server

    def edge(self, position=None, papers_age=0):
        home = self.base / os.urandom(4).hex()
        keyring = enrol(home, self.operator.invite(edge=True)[0], Role.EDGE)
        old, root = keyring.credential, Keyring(self.cloud.folder).root_key()
        keyring.renew(tls.issue(root, old.id, old.role, old.name, old.raw_key, time.time() - papers_age))
        return self._serve(home, listen("127.0.0.1", 0), position)

    def device(self, position=None, name=None, **options):
        (code,) = self.operator.invite(name=name)
        return self.enter_context(Membership(self.base / os.urandom(4).hex(), code, position, **options))

    def events(self):
        return [(entry["event"], entry["who"]) for entry in self.operator.overview(1000)["audit"]]

    def locations(self):
        return {int(id): at for id, at in json.loads(self.operator.request("GET", "/locations")).items()}


def stores_of(kind, folder):
    return services.shared() if kind == "postgresql" else Stores(f"sqlite://{folder}", f"file://{folder}")


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def fleeting(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleeting")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edge, "_WAIT", 60)
        with Fleeting(folder, stores_of(request.param, folder)) as fleeting:
            fleeting.rome, fleeting.oslo = fleeting.edge(ROME), fleeting.edge(OSLO, LIFETIME / 2)
            yield fleeting


@pytest.fixture(params=["sqlite", "postgresql"])
def two(request, tmp_path):
    """Two instances' connections to one edge's store."""
    stores, space = stores_of(request.param, tmp_path), Space(os.urandom(32), 1)
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(stores.store(space, [edge.ROUTES]))) for _ in range(2)]


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(edge, "FRESH", -1)
    monkeypatch.setattr(edge, "STALE", -1)


def test_a_device_joins_moves_and_leaves_and_the_cloud_logs_each_once(fleeting):
    device = fleeting.device(OSLO, name="mill")
    client = device.join().client
    assert fleeting.locations()[device.id] == fleeting.oslo.id
    assert device.verify(device.request("GET", f"/credentials/{device.id}")).name == "mill"
    assert device.move(ROME).edge.id == fleeting.locations()[device.id] == fleeting.rome.id
    with pytest.raises(errors.NoSession):
        client.request("GET", "/notes")
    device.leave()
    assert device.id not in fleeting.locations()
    told = sorted(event for event, who in fleeting.events() if who == "mill")
    assert told == ["enrolled", "invited", "joined", "joined", "left", "left"]


def test_a_replay_is_refused_by_another_instance_and_reaches_the_log(fleeting, eager):
    device = fleeting.device(ROME)
    headers = (client := device.join().client).headers("POST", "/notes", b"")
    answers = [send(client, device.root, "POST", "/notes", headers) for _ in range(2)]
    assert answers == [200, "unauthenticated"] and device.request("GET", "/notes") == b"[0]"
    assert ("refused", "127.0.0.1") in fleeting.events()


def test_revocation_holds_at_every_instance(fleeting, eager):
    for where in (0, fleeting.rome.id):
        device = fleeting.device(edge=where)
        device.join()
        fleeting.operator.revoke(device.name)
        with pytest.raises(errors.Revoked):
            device.request("GET", "/notes")


def test_an_instance_that_was_frozen_learns_of_a_revocation_before_it_serves(fleeting):
    device = fleeting.device()
    with fleeting.cloud.opened() as parts:
        assert device.id not in parts.cloud.revoked
        fleeting.operator.revoke(device.name)
        eventually(lambda: device.id in parts.edge.revoked)


def test_clusters_follow_the_devices(fleeting, monkeypatch):
    monkeypatch.setattr(cloud, "RECLUSTER", 0)
    assert {fleeting.device((60 + step, 10)).join().cluster for step in range(3)} == {fleeting.oslo.id}
    eventually(lambda: [61, 10] in [one["centre"] for one in fleeting.operator.overview()["clusters"]])


def test_papers_that_one_instance_renewed_serve_the_next_though_the_secret_is_old(fleeting):
    with fleeting.oslo.opened() as parts:
        assert Keyring(fleeting.oslo.folder).credential.due(time.time())
        assert not parts.edge.keyring.credential.due(time.time())


def test_instances_share_one_sweep_and_one_limit_on_logged_refusals(fleeting, monkeypatch):
    monkeypatch.setattr(node, "ABANDONED", -3600)
    left, began = [], time.time()
    for _ in range(2):
        with fleeting.cloud.opened() as parts:
            parts.cloud.check_stores()
            (blobs := parts.cloud.vault.blobs("job")).append("up", 0, [b"1"])
            asyncio.run(parts.cloud.sweep(lambda: {"job": ()}))
            left.append(blobs.received("up"))
            for _ in range(50):
                parts.cloud.refused("stranger", "")
    assert left == [None, 1]
    assert 50 <= fleeting.events().count(("refused", "stranger")) <= 51 + time.time() - began


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(steps=st.lists(st.tuples(st.integers(0, 1), st.integers(-200, 200), st.integers(0, 9)), max_size=12))
def test_no_message_is_accepted_twice_whatever_the_instances_clocks_say(two, steps):
    key, sent, accepted = Ed25519PrivateKey.generate(), [], []
    instances = [SharedReplays(store, key) for store in two]
    for which, skew, again in steps:
        replays, now = instances[which], time.time() + skew
        for _ in range(2):  # As a client, which takes the epoch from a refusal.
            sent.append((replays.epoch, int(now), os.urandom(16)))
            with contextlib.suppress(Refused):
                replays.accept(*sent[-1], now)
                accepted.append(sent[-1])
        assert accepted[-1] == sent[-1]
        old = sent[again % len(sent)]
        for replays in instances:
            with contextlib.suppress(Refused):
                replays.accept(*old, old[1] + WINDOW / 2)
                accepted.append(old)
    assert len(set(accepted)) == len(accepted)


def test_a_crash_of_postgresql_outdates_the_nonces_that_it_forgot():
    with contextlib.closing(services.shared().store(Space(os.urandom(32), 1), [edge.ROUTES])) as store:
        replays = SharedReplays(store, Ed25519PrivateKey.generate())
        message = replays.epoch, int(now := time.time()), b"once"
        replays.accept(*message, now)
        with services.postgres().outage():
            pass
        with pytest.raises(Refused):
            replays.accept(*message, now)
        replays.accept(replays.epoch, int(now := time.time()), b"next", now)


def test_an_answer_that_a_frozen_instance_gets_late_undoes_no_revocation(two):
    (frozen, other), now = map(Tidings, two), time.time()
    other.note(now - 1, Directory(revoked={7}))
    frozen.note(now - 100, Directory())
    frozen.note(now - 100, None, "It timed out.")
    frozen.note(now + 2, Directory())  # Asked for first, by a clock that is ahead.
    for tidings in (frozen, Tidings(two[1])):
        assert (tidings.known.directory.revoked, tidings.known.failure) == ({7}, "")

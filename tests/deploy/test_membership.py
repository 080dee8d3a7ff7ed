import json
import shutil
import threading
import time

import pytest
from deploy import probes
from deploy.field import Field
from deploy.probes import eventually

from tierfed.core.errors import InputError
from tierfed.deploy.members import cloud, edge, founding, membership
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.members.relay import PLEA, Relay
from tierfed.deploy.net import errors
from tierfed.deploy.trust import tls
from tierfed.deploy.trust.files import read_key
from tierfed.deploy.trust.keyring import Keyring
from tierfed.privacy.wire import Refused
from tierfed.protocol.credentials import LIFETIME, Code

OSLO, ROME, MILAN = (59.91, 10.75), (41.9, 12.5), (45.46, 9.19)


@pytest.fixture
def field(tmp_path):
    with Field(tmp_path, cloud=[probes.CLOUD], edge=[probes.EDGE]) as field:
        yield field


@pytest.fixture
def eager_edges(monkeypatch):
    """Edges ask the cloud before every request, as they do after a pause."""
    monkeypatch.setattr(edge, "FRESH", -1)
    monkeypatch.setattr(edge, "STALE", -1)


def events(field):
    return [(entry["event"], entry["who"]) for entry in field.operator.overview()["audit"]]


def locations(field):
    return {int(id): at for id, at in json.loads(field.operator.request("GET", "/locations")).items()}


def age(field, folder, seconds):
    """Replace a member's papers by ones that were issued so long ago."""
    keyring, root = Keyring(folder), read_key(field.cloud.folder / "root.pem")
    old = keyring.credential
    keyring.renew(tls.issue(root, old.id, old.role, old.name, old.raw_key, time.time() - seconds))


def test_the_cloud_alone_serves_devices_and_logs_them(field):
    device = field.device(name="=mill <1>")
    eventually(lambda: json.loads(device.request("GET", "/up")) == {str(device.id): 0})
    device.leave()
    expected = {(event, "=mill <1>") for event in ("invited", "enrolled", "joined", "isolated", "left")}
    eventually(lambda: set(events(field)) == expected and not locations(field))


def test_wrong_used_expired_and_withdrawn_codes_are_refused(field):
    used, withdrawn = field.operator.invite(count=2, name="site")
    (expired,) = field.operator.invite(expires=1e-6)
    code = Code.parse(used)
    Membership(field.home(), used).close()
    field.operator.revoke("site-2")
    members = field.operator.overview()["members"]
    wrong = str(Code(code.role, code.root, bytes(16), code.address))
    for text, why in ((wrong, "unknown"), (used, "been used"), (expired, "expired"), (withdrawn, "revoked")):
        with pytest.raises(InputError, match=why):
            Membership(field.home(), text)
    with pytest.raises(InputError, match="tierfed edge"):
        Membership(field.home(), field.operator.invite(edge=True, expires=1e-6)[0])
    assert field.operator.overview()["members"] == members
    assert [event for event, _ in events(field)].count("refused") == 4


def test_a_code_is_not_shown_to_a_server_of_another_root(field, tmp_path):
    code = Code.parse(field.operator.invite()[0])
    with Field(tmp_path / "other") as other, pytest.raises(errors.WrongRoot):
        Membership(field.home(), str(Code(code.role, code.root, code.secret, other.cloud.address)))


def test_a_crash_between_redeeming_and_storing_loses_nothing(field, monkeypatch):
    (code,) = field.operator.invite()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Keyring, "create", lambda *_: 1 / 0)
        Membership(None, code)
    with Membership(None, code) as first, Membership(first.home) as second:
        assert first.id == second.id == 2
        assert second.join().edge.id == 0
    with pytest.raises(InputError, match="folder of its own"):
        Membership(first.home, field.operator.invite()[0])


def test_names_are_unique_until_revoked_and_ids_for_ever(field):
    first = field.device(name="mill")
    for name in ("mill", "cloud", "bad\n"):
        with pytest.raises(InputError):
            field.operator.invite(name=name)
    with pytest.raises(InputError, match="Did you mean 'mill'"):
        field.operator.revoke("mil")
    field.operator.revoke("mill")
    assert field.device(name="mill").id > first.id


def test_an_operator_works_from_a_copy_until_replaced(field, tmp_path):
    with Operator(shutil.copytree(field.folder / "operator", tmp_path / "laptop")) as remote:
        assert Membership(field.home(), remote.invite(name="far")[0]).name == "far"
        founding.replace_operator(field.folder)
        with pytest.raises(errors.Revoked):
            eventually(lambda: not remote.overview())
    with Operator(field.folder) as new:
        new.revoke("far")


def test_revocation_reaches_a_separate_edge_and_its_peers(field, eager_edges):
    field.edge()
    device, peer = field.device(), field.device()
    device.request("POST", "/notes")
    field.operator.revoke(device.name)
    with pytest.raises(errors.Revoked):
        eventually(lambda: device.request("GET", "/notes") is None)
    peer.join()
    with pytest.raises(Refused, match="revoked"):
        peer.verify(device.credential)
    field.cloud.kill()  # The device now goes by its stored directory, and the edge by its stored list.
    with pytest.raises(errors.Revoked):
        Membership(device.home).join()


def test_a_revocation_made_while_the_cloud_is_down_holds(field):
    device = field.device()
    device.join()
    field.cloud.kill()
    field.operator.revoke(device.name)
    field.cloud.start()
    with pytest.raises(errors.Revoked):
        device.request("GET", "/notes")


def test_an_edge_outlives_the_cloud_for_a_while_and_then_serves_nobody(field, eager_edges, monkeypatch):
    north, device = field.edge(), field.device()
    device.join()
    field.cloud.kill()
    north.kill()
    north.start()
    assert Membership(device.home).request("GET", "/notes") == b"[]"
    with monkeypatch.context() as patch, pytest.raises(errors.CutOff):
        patch.setattr(edge, "GRACE", 0)
        device.request("GET", "/notes", patience=0)
    field.cloud.start()
    assert device.request("GET", "/notes") == b"[]"


def test_devices_leave_a_revoked_edge(field, eager_edges):
    north, device = field.edge(name="north"), field.device()
    assert device.join().edge.id == north.id
    field.operator.revoke("north")
    eventually(lambda: device.request("GET", "/up") and device.edge == 0)


def test_a_device_moves_and_fails_over_to_the_next_nearest_and_last_to_the_cloud(field, monkeypatch):
    monkeypatch.setattr(membership, "FAIL_OVER", 0)
    oslo, rome, milan = (field.edge(city) for city in (OSLO, ROME, MILAN))
    device = field.device((59, 10))
    assert device.join().edge.id == oslo.id
    assert device.move((41, 12)).edge.id == rome.id
    for dying, heir in ((rome, milan), (milan, oslo), (oslo, field.cloud)):
        eventually(lambda dying=dying: locations(field) == {device.id: dying.id})
        dying.kill()
        device.request("POST", "/notes")
        assert device.edge == heir.id


def test_clusters_follow_the_devices(field, monkeypatch):
    monkeypatch.setattr(cloud, "RECLUSTER", 0)
    rome, _ = field.edge(ROME), field.edge(OSLO)
    devices = [field.device((40 + step, 12)) for step in range(3)]

    def centre():
        return next(
            (one["centre"] for one in field.operator.overview()["clusters"] if one["edge"] == rome.id), None
        )

    assert {device.join().cluster for device in devices} == {rome.id}
    eventually(lambda: centre() == [41, 12])
    devices[0].move((43, 12))
    eventually(lambda: centre() == [42, 12])


def test_a_session_is_renewed_or_regained_unnoticed(field, monkeypatch):
    device = field.device()
    with monkeypatch.context() as patch:
        patch.setattr(edge, "SESSION", 0)
        first = device.join()
    device.request("POST", "/notes")
    assert device.session is not first
    Membership(device.home).join().client.request("DELETE", "/v1/admission/session")
    assert device.request("GET", "/notes") == b"[0]"


@pytest.mark.parametrize("seconds", [LIFETIME / 2, 2 * LIFETIME], ids=["due", "expired"])
def test_every_member_renews_its_papers(field, seconds):
    north, home = field.edge(), field.device().home
    folders = [field.cloud.folder, north.folder, home, field.folder / "operator"]
    north.kill()
    field.cloud.kill()
    for folder in folders:
        age(field, folder, seconds)
    field.cloud.start()
    north.start()
    with Membership(home) as device, Operator(field.folder) as operator:
        assert device.join().edge.id == north.id
        assert operator.overview()
    assert not any(Keyring(folder).credential.due(time.time()) for folder in folders)


def test_a_running_cloud_shows_its_renewed_certificate(field):
    def shown():
        with probes.connect(field.operator._cloud, field.operator.root) as connection:
            return connection.getpeercert()["serialNumber"]

    first = shown()
    assert shown() == first
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tierfed.protocol.credentials.RENEW_WITHIN", 2 * LIFETIME)
        assert shown() != first


@pytest.fixture
def represented(field, monkeypatch):
    monkeypatch.setattr(membership, "_DETOUR", 60)
    field.edge()
    representative = field.device(represent="127.0.0.1:0")
    representative.join()
    eventually(lambda: field.operator.overview()["representatives"])
    return representative, field.device()


def test_a_device_joins_through_its_representative(represented):
    representative, device = represented
    assert device.join().representative == representative.id
    assert device.request("GET", "/notes") == b"[]"


@pytest.mark.parametrize("fault", ["challenge", "plea", "answer", "huge", "down", "stalls"])
def test_a_bad_representative_cannot_keep_a_device_out(represented, monkeypatch, fault):
    (representative, device), honest, done = represented, Relay.carry, threading.Event()

    def altered(data, step):
        return data[:-1] + bytes([data[-1] ^ 1]) if step == fault else data

    def carry(relay, path, message):
        if fault in ("stalls", "huge"):
            return bytes(2**20) if fault == "huge" else bytes(done.wait())
        if path == PLEA:
            return altered(honest(relay, path, altered(message, "plea")), "answer")
        return altered(honest(relay, path, message), "challenge")

    monkeypatch.setattr(Relay, "carry", carry)
    if fault == "down":
        representative._relay.close()
    if fault == "stalls":
        monkeypatch.setattr(membership, "_DETOUR", 0.2)
    session = device.join()
    done.set()
    assert (session.edge.id, session.representative) == (representative.edge, None)
    assert device.request("GET", "/notes") == b"[]"


def test_a_plea_that_was_held_back_does_not_undo_leaving(field, represented, monkeypatch):
    (representative, device), honest, held = represented, Relay.carry, []
    monkeypatch.setattr(
        Relay,
        "carry",
        lambda relay, path, data: (held.append(data) or b"") if path == PLEA else honest(relay, path, data),
    )
    client = device.join().client
    device.leave()
    representative.request("POST", PLEA, held[0])
    with pytest.raises(errors.NoSession):
        client.request("GET", "/notes")

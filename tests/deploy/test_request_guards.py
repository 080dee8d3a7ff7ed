import contextlib
import json
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from deploy import probes
from deploy.field import Field
from deploy.probes import connect, eventually, head, send
from hypothesis import given
from hypothesis import strategies as st

from tierfed.deploy.net import dialling, errors
from tierfed.deploy.net.client import Client
from tierfed.deploy.net.limits import Buckets
from tierfed.deploy.net.routes import MAX_BODY, PIECE
from tierfed.privacy.wire import Refused
from tierfed.protocol.credentials import Role


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    with Field(tmp_path_factory.mktemp("guards"), cloud=[probes.CLOUD], edge=[probes.EDGE]) as field:
        field.north, field.south = field.edge(name="north"), field.edge(name="south")
        field.regular = field.device(edge="north")
        yield field


@pytest.fixture
def device(field):
    """A device at the north edge, whose notes the test must leave as they are."""
    before = field.regular.request("GET", "/notes")
    yield field.regular
    assert field.regular.request("GET", "/notes") == before


def signed(device, method, target, body=b"", on_behalf=b""):
    return device.join().client.headers(method, target, body, on_behalf)


def post(device, headers, body=b"", target="/notes"):
    return send(device.join().client, device.root, "POST", target, headers, body)


def test_a_replay_is_refused_also_after_a_restart(field, device):
    headers = signed(device, "POST", target := f"/at/{field.north.id}")
    assert [post(device, headers, target=target) for _ in range(2)] == [200, "unauthenticated"]
    field.north.kill()
    field.north.start()
    assert post(device, headers, target=target) == "stale"


def test_unsigned_and_altered_requests_are_refused_and_logged(field, device):
    assert post(device, {}) == "unauthenticated"
    assert post(device, signed(device, "POST", "/notes", b"yes"), b"no!") == "unauthenticated"
    assert post(device, signed(device, "GET", "/notes")) == "unauthenticated"
    assert post(device, signed(device, "POST", "/notes"), target="/notes?more") == "unauthenticated"
    south = Client(field.south.address, field.south.id, device.keyring)
    assert send(south, device.root, "POST", "/notes", signed(device, "POST", "/notes")) == "unauthenticated"
    eventually(lambda: any("body is not" in entry["detail"] for entry in field.operator.overview()["audit"]))


def test_each_role_reaches_only_its_own_routes(field, device):
    with pytest.raises(errors.Forbidden):
        Client(field.cloud.address, 0, device.keyring).request("POST", "/v1/members/invitations", {})
    with pytest.raises(errors.Forbidden):
        field.operator.request("POST", "/notes")
    with pytest.raises(errors.NoSession):
        Client(field.south.address, field.south.id, device.keyring).request("POST", "/notes")


def test_only_an_edge_speaks_for_another_and_only_on_routes_that_allow_it(field, device):
    target = f"/at/{field.north.id}"
    assert (
        post(device, signed(device, "POST", target, on_behalf=device.credential), target=target)
        == "unauthenticated"
    )
    south = Client(field.north.address, field.north.id, type(device.keyring)(field.south.folder))
    with pytest.raises(errors.Forbidden):
        south.request("POST", target)
    assert post(device, south.headers("POST", "/notes", b"", device.credential)) == "forbidden"
    assert (
        post(device, south.headers("POST", target, b"", field.operator.credential), target=target)
        == "unauthenticated"
    )


def test_a_piece_is_forwarded_with_its_sender(field, device):
    for owner in (field.south.id, 0):
        reply = json.loads(device.request("POST", f"/at/{owner}?text=a%26b é", bytes(PIECE)))
        assert reply == {
            "edge": owner,
            "id": device.id,
            "via": field.north.id,
            "size": PIECE,
            "text": "a&b é",
        }
    with pytest.raises(errors.NotFound):
        device.request("POST", "/at/999")


def test_an_oversized_body_is_refused_before_it_is_sent(device):
    assert post(device, {**signed(device, "POST", "/notes"), "content-length": 2**40}) == "too-large"
    with pytest.raises(errors.TooLarge):
        device.request("POST", "/notes", bytes(MAX_BODY + 1))


def test_a_truncated_or_chunked_body_changes_nothing(device):
    headers = signed(device, "POST", "/notes", b"whole")
    with connect(device.join().client, device.root) as connection:
        connection.sendall(head("POST", "/notes", {**headers, "content-length": 5}) + b"who")
    with connect(device.join().client, device.root) as connection:
        chunked = {**signed(device, "POST", "/notes"), "transfer-encoding": "chunked"}
        connection.sendall(head("POST", "/notes", chunked) + b"0\r\n\r\n")
        assert connection.recv(12).endswith(b"400")


def test_an_endless_head_is_cut_off(device):
    with (
        connect(device.join().client, device.root) as connection,
        pytest.raises((ConnectionError, ssl.SSLError)),
    ):
        connection.sendall(b"GET /notes HTTP/1.1\r\nx: ")
        for _ in range(4096):
            connection.sendall(b"x" * 2**14)


def test_a_client_talks_only_to_the_member_that_it_dialled_under_its_root(field):
    root = field.operator.root.public_bytes_raw()
    other = Ed25519PrivateKey.generate().public_key().public_bytes_raw()
    for client in (Client(field.cloud.address, 0, other), Client(field.north.address, 0, root)):
        with pytest.raises(errors.WrongRoot):
            client.request("GET", "/openapi.json")


def test_a_member_of_another_federation_is_refused(device, tmp_path):
    with Field(tmp_path) as other:
        stranger = Client(device.join().client.address, device.edge, other.device().keyring)
        assert post(device, stranger.headers("POST", "/notes", b"")) == "unauthenticated"


@pytest.mark.parametrize("skew", [-1.7e9, 40 * 86400])
def test_a_wrong_clock_does_no_harm(field, monkeypatch, skew):
    monkeypatch.setattr(
        dialling, "time", SimpleNamespace(time=lambda: time.time() + skew, monotonic=time.monotonic)
    )
    device = field.device(edge="south")
    assert device.request("GET", "/notes") == b"[]"
    assert device.verify(field.operator.credential, Role.OPERATOR).name == "operator"


def test_credentials_come_by_id_and_are_checked_offline(field, device):
    absent = field.device(name="absent")
    assert device.verify(device.request("GET", f"/credentials/{absent.id}"), Role.DEVICE).name == "absent"
    assert device.request("GET", "/credentials/999") == b""
    with pytest.raises(Refused):
        device.verify(absent.credential, Role.OPERATOR)
    with pytest.raises(Refused):
        device.verify(absent.credential.replace(b"absent", b"forged"))


def test_long_polls_hold_no_threads_and_tell_a_revoked_device_nothing(field):
    waker, victim = field.device(edge=0), field.device(edge=0)
    waker.join()
    with ThreadPoolExecutor(21, "poller") as pool:
        others = threading.active_count()
        polls = [pool.submit(waker.request, "GET", "/poll") for _ in range(20)]
        last = pool.submit(victim.request, "GET", "/poll")
        waker.request("POST", "/wake/21")
        assert threading.active_count() <= others + 21
        field.operator.revoke(victim.name)
        waker.request("POST", "/wake/21", b"news")
    assert [poll.result() for poll in polls] == [b"news"] * 20
    assert isinstance(last.exception(), errors.Revoked)


def test_a_flood_from_one_device_is_slowed_and_others_are_not(field, device, monkeypatch):
    other = field.device(edge="north")
    monkeypatch.setattr(field.north.server.app._gate, "_members", Buckets(rate=0, burst=3))
    with pytest.raises(errors.Busy):
        for _ in range(4):
            other.request("GET", "/notes", patience=0)
    assert device.request("GET", "/notes")


def test_a_bucket_refills_at_its_rate():
    bucket = Buckets(rate=2, burst=2)
    assert [bucket.take("a", now) for now in (0, 0, 0, 0.4, 0.5, 9, 9, 9)] == [1, 1, 0, 0, 1, 1, 1, 0]


def test_the_openapi_document_lists_added_routes(field):
    document = json.loads(field.operator.request("GET", "/openapi.json"))
    assert document["paths"]["/notes"]["post"]["summary"] == "Keep a note."
    assert document["paths"]["/at/{edge}"]["post"]["parameters"][0]["schema"] == {"type": "integer"}
    assert "Sighting" in document["components"]["schemas"]


values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["name", "count", "expires", "ids"]), inner)
    ),
    max_leaves=4,
)


@given(body=values | st.binary(), path=st.text(max_size=8))
def test_rubbish_is_never_a_server_error(field, body, path):
    ends = [
        "members",
        "members/credentials",
        "members/revocations",
        "admission/hello",
        "admission/plea",
        path,
    ]
    for end in ends:
        with contextlib.suppress(errors.Rejected):
            assert field.operator.request("POST", f"/v1/{end}", body, patience=0).startswith(b"{")

"""What a platform that ends TLS can and cannot do to the requests that it carries."""

import asyncio

import pytest

from tierfed.deploy.functions.instance import Request, _answer
from tierfed.deploy.members.assembly import assemble
from tierfed.deploy.members.enrolment import enrol
from tierfed.deploy.members.founding import init
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.net import errors
from tierfed.deploy.net.client import Client
from tierfed.deploy.net.proofs import CHALLENGE_HEADER
from tierfed.deploy.storage.urls import Stores
from tierfed.deploy.trust.keyring import Keyring
from tierfed.protocol.credentials import Code, Role

ADDRESS = "web+https://127.0.0.1:9"


class Platform:
    """Hands clients' requests to a cloud. `change` makes a list of each, and the last one's reply goes back."""

    def __init__(self, runner, parts):
        self._runner, self._parts, self.seen, self.change = runner, parts, [], lambda request: [request]

    def carry(self, client, method, target, body):
        sent, (path, _, query) = client.headers(method, target, body), target.partition("?")
        self.seen.append(request := Request(method, path, query, dict(sent), body, "127.0.0.1"))
        *_, reply = (self._runner.run(_answer(self._parts, one)) for one in self.change(request))
        return client._result(sent, reply.status, dict(reply.headers), reply.body)


@pytest.fixture
def platform(tmp_path, monkeypatch):
    init(tmp_path, ADDRESS)
    with asyncio.Runner() as runner, Operator(tmp_path) as operator:
        parts = assemble(Keyring(tmp_path / "cloud"), Stores(), ADDRESS)
        platform = Platform(runner, parts)
        monkeypatch.setattr(Client, "_send", lambda client, *request: platform.carry(client, *request[:3]))
        platform.operator = operator
        operator.overview()
        yield platform
        runner.run(parts.close())


def moved(request, into, out_of):
    """Both headers' bytes in one of them."""
    both = request.headers[CHALLENGE_HEADER] + request.headers["authorization"]
    return request._replace(headers={into: both, out_of: ""})


CHANGES = {
    "no such path": lambda request: request._replace(path="/v1/absent"),
    "an open path": lambda request: request._replace(method="GET", path="/openapi.json", body=b""),
    "the query": lambda request: request._replace(query="a=1"),
    "the body": lambda request: request._replace(body=request.body.replace(b"2", b"3")),
    "a long body": lambda request: request._replace(body=bytes(2**19)),
    "no signature": lambda request: request._replace(headers=request.headers | {"authorization": ""}),
    "one header": lambda request: moved(request, CHALLENGE_HEADER, "authorization"),
    "the other header": lambda request: moved(request, "authorization", CHALLENGE_HEADER)._replace(
        method="GET", path="/openapi.json", body=b""
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_answer_to_an_altered_request_is_never_taken_for_the_servers_word(platform, change):
    platform.change = lambda request: [CHANGES[change](request)]
    with pytest.raises(errors.Unavailable):
        platform.operator.request("POST", "/v1/members/credentials", {"ids": [2]}, patience=0)


def test_a_true_refusal_still_arrives_as_one(platform):
    with pytest.raises(errors.NotFound):
        platform.operator.request("GET", "/v1/absent", patience=0)


def test_a_request_that_is_delivered_twice_is_done_once_and_its_sender_tries_again(platform):
    copies = iter([2, 1])
    platform.change = lambda request: [request] * next(copies)
    platform.operator.request("POST", "/v1/members/invitations", {}, patience=0)
    platform.change = lambda request: [request]
    assert [one["state"] for one in platform.operator.overview()["members"]].count("invited") == 2


def test_a_code_is_redeemed_without_showing_its_secret(platform, tmp_path):
    (code,) = platform.operator.invite(name="mill")
    assert enrol(tmp_path / "mill", code, Role.DEVICE).name == "mill"
    secret = Code.parse(code).secret
    assert not any(secret in request.body for request in platform.seen)
    with pytest.raises(errors.BadCode, match="has been used"):
        enrol(tmp_path / "other", code, Role.DEVICE)

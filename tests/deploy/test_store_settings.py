"""Wrong URLs are named without their secrets, and a server runs only on the stores that hold its state."""

import contextlib
import re
import shutil
import sys
import tarfile
import threading
import traceback
from pathlib import Path

import pytest
import services
from click.testing import CliRunner
from deploy.field import InThread
from deploy.probes import eventually
from programs import free_port
from reference import assert_same, fleet, mlp

import tierfed
from tierfed.cli import federation as commands
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.core.policy import Policy
from tierfed.deploy.device.agent import Agent
from tierfed.deploy.device.holdings import OwnData
from tierfed.deploy.jobs.servers import cloud_server, edge_server
from tierfed.deploy.members.founding import init, replace_operator
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.net.errors import Revoked
from tierfed.deploy.storage import settling
from tierfed.deploy.storage.urls import Space, Stores
from tierfed.deploy.trust.keyring import Keyring
from tierfed.deploy.trust.secret import SecretKeyring, pack
from tierfed.learn.sources import as_source

SECRETS = (services.PASSWORD, services.SECRET, "hunter", "two2")


def refusal(call, *arguments, **options):
    with pytest.raises(InputError) as caught:
        call(*arguments, **options)
    told = "".join(traceback.format_exception(caught.value.with_traceback(None)))
    assert not any(secret in told for secret in SECRETS)
    return str(caught.value)


@contextlib.contextmanager
def running(make):
    server = InThread(None, make)
    try:
        yield server
    finally:
        server.kill()


def test_wrong_urls_are_named_and_their_secrets_are_not(tmp_path, caplog, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    good, s3, closed = services.shared(), services.s3(), f"127.0.0.1:{free_port()}"
    wrong = {
        ("mysql://u:hunter2@127.0.0.1/db", None): "--database must be",
        (f"postgresql://u:hunter@two2@{closed}/db", None): "malformed",
        ("postgresql://127.0.0.1:hunter/two2@127.0.0.1/db", None): "malformed",
        (f"postgresql://u:hunter%zz@{closed}/db", None): "malformed",
        (f"postgresql://{closed}/db?pasword=hunter2", None): "malformed",
        (f"postgresql://u:hunter2@{closed}/db", None): f"postgresql://{closed}/db: Connection refused",
        (good.database.replace(services.PASSWORD, "hunter2"), None): "password authentication failed",
        (good.database + "x", None): 'database "postgresx" does not exist',
        ("sqlite://relative", None): "three slashes",
        (None, "https://u:hunter2@127.0.0.1/bucket"): "--blobs must be",
        (None, s3.url_of("tierfed", "hunter/two2")): "malformed",
        (None, good.blobs + "&secret=hunter2"): "malformed",
        (None, f"s3://tierfed?endpoint=http://u:hunter2@{closed}"): "malformed",
        (None, f"s3://tierfed?endpoint={s3.endpoint}"): "needs credentials",
        (
            None,
            s3.url_of("tierfed", "hunter2"),
        ): f"s3://tierfed at {s3.endpoint}: it answers SignatureDoesNotMatch",
        (None, s3.url_of("absent")): "s3://absent at .*: it answers NoSuchBucket",
        (None, f"s3://u:hunter2@tierfed?endpoint=http://{closed}"): "it gives no answer",
    }
    for number, (urls, why) in enumerate(wrong.items()):
        assert re.search(why, refusal(lambda: init(tmp_path / str(number), None, Stores(*urls))))  # noqa: B023
    assert not any(secret in caplog.text + repr(good) for secret in SECRETS)


def test_a_database_on_another_machine_must_prove_its_name_unless_the_url_says_otherwise(monkeypatch):
    monkeypatch.delenv("PGSSLMODE", raising=False)
    # With hostaddr, the name is not looked up.
    url = services.postgres().url.replace("127.0.0.1", "db.invalid") + "?hostaddr=127.0.0.1"
    space = Space(bytes(32), 1)
    assert "sslrootcert=FILE" in refusal(Stores(url).store, space, [])
    Stores(url + "&sslmode=disable").store(space, []).close()
    monkeypatch.setenv("PGSSLMODE", "prefer")
    Stores(url).store(space, []).close()


@pytest.mark.parametrize("extra, package", [("postgres", "psycopg"), ("s3", "obstore")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, extra, package):
    stores = services.shared()
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"tierfed.deploy.storage.{extra}", raising=False)
    assert f"[{extra}] extra" in refusal(init, tmp_path, None, stores)


def test_a_cloud_runs_only_on_the_stores_that_it_was_made_with(tmp_path):
    stores, folder = services.shared(), tmp_path / "federation"
    made = CliRunner().invoke(commands.init, [str(folder)], env=services.environment(stores))
    assert made.exit_code == 0
    keys = tmp_path / "keys"
    keys.write_text(CliRunner().invoke(commands.keys, ["--federation", str(folder)]).stdout)

    def start(**options):
        return cloud_server(folder, port=0, **(vars(stores) | options))

    assert "keeps its records in postgresql://127.0.0.1" in refusal(start, database=None)
    assert "keeps its records in" in refusal(replace_operator, folder)
    assert "no records of this federation" in refusal(start, database=f"sqlite://{tmp_path}/empty")
    for blobs in (None, f"file://{tmp_path}/empty", services.s3().url_of("tierfed/elsewhere")):
        assert "the same --blobs" in refusal(start, blobs=blobs)
    assert "give --database" in refusal(start, keys=keys, database=None)
    assert "for `tierfed cloud`" in refusal(edge_server, None, None, keys=keys, **vars(stores))
    assert "name of a file" in refusal(start, keys=keys.read_text())
    for text in ("", keys.read_text()[:-40], "keys1_W10", "keys2_" + keys.read_text()[6:]):
        assert "whole keys" in refusal(SecretKeyring, text)
    replace_operator(folder, stores)
    with running(start) as cloud, Operator(folder) as operator:
        device = Membership(tmp_path / "device", operator.invite()[0])
        assert device.join().edge.address == cloud.address
        device.close()
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not any(secret.encode() in stored for secret in SECRETS) and not list(folder.rglob("*.sqlite"))
    assert len(pack(folder / "cloud")) < 2048


def test_a_move_that_was_cut_short_goes_on_and_overwrites_nothing(tmp_path, monkeypatch):
    init(folder := tmp_path / "federation")
    shutil.copytree(folder, twin := tmp_path / "twin")
    with Operator(folder) as operator:
        operator.invite(name="early")
    database = services.postgres().url

    def start(folder, **options):
        return cloud_server(folder, port=0, database=database, **options)

    assert "Add --move" in refusal(start, folder)
    for victim, step in ((settling.Store, "set_fact"), (Path, "replace")):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            honest = getattr(victim, step)
            patch.setattr(
                victim, step, lambda *a, honest=honest: 1 / 0 if "moved" in str(a[1])[-6:] else honest(*a)
            )
            start(folder, move=True)
        assert "keeps its records in" in refusal(cloud_server, folder, port=0)
    with running(lambda: start(folder, move=True)), Operator(folder) as operator:
        operator.invite(name="late")
        assert [member["name"] for member in operator.overview()["members"]][2:] == ["early", "late"]
        assert [entry["who"] for entry in operator.overview()["audit"]] == ["early", "late"]
    assert "already holds records" in refusal(start, twin, move=True)


@pytest.mark.parametrize("moved", [False, True], ids=["in place", "moved to postgresql and s3"])
def test_what_the_first_release_stored_in_the_middle_of_a_round_opens_whole(tmp_path, moved):
    """Release 0.1.0 ran one job to its end, and was killed in round 2 of another, with two of three uploads in.

    It had an edge (member-0), three devices with the rows of `fleet()`, and a revoked one (member-4).
    """
    with tarfile.open(Path(__file__).with_name("federation-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    folder, data, options = (
        tmp_path / "federation",
        fleet(),
        {"batch_size": 8, "lr": 0.1, "executor": "eager"},
    )
    where = {"port": free_port(), **(vars(services.shared()) | {"move": True} if moved else {})}
    with contextlib.ExitStack() as stack:
        cloud = stack.enter_context(running(lambda: cloud_server(folder, **where)))
        for member in tmp_path.glob("member-*"):
            Keyring(member).redirect(cloud.address)
        where["port"] = free_port()
        stack.enter_context(running(lambda: edge_server(tmp_path / "member-0", None, **where)))
        for number, pair in enumerate(data, 1):
            member = stack.enter_context(Membership(tmp_path / f"member-{number}"))
            agent = Agent(member, OwnData(as_source(pair), ReadOptions()), Policy(), print)
            threading.Thread(target=agent.run, daemon=True).start()
            stack.callback(agent.stop)
        with pytest.raises(Revoked):
            stack.enter_context(Membership(tmp_path / "member-4")).join()
        federation = tierfed.Federation(folder)
        eventually(lambda: [job["state"] for job in federation.status()["jobs"]] == ["done", "done"])
        for job, rounds in zip(federation.status()["jobs"], (1, 3), strict=True):
            found = federation.fetch(job["id"], model=mlp())
            assert [record["devices"] for record in found.history] == [3] * rounds
            assert_same(found.model, tierfed.train(data, model=mlp(), rounds=rounds, **options).model, 1e-5)
        with Operator(folder) as operator:
            assert ("revoked", "thief") in [
                (one["event"], one["who"]) for one in operator.overview()["audit"]
            ]
    if moved:
        home = Stores().vault(Space(b"", None, folder / "cloud"))
        assert not home.stock() and not list(tmp_path.rglob("*.sqlite"))

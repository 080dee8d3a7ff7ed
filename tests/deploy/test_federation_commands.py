import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from deploy.field import Field

from tierfed.cli import federation
from tierfed.core.errors import InputError
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.members.serving import cloud_server
from tierfed.deploy.net.errors import DiskFull
from tierfed.protocol.credentials import Code


def run(command, *arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    with Field(tmp_path_factory.mktemp("processes"), processes=True) as field:
        yield field


def test_init_and_invite_work_before_the_cloud_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(federation.init, "--address", "fl.example.org:9000")
    codes = [
        Code.parse(line) for line in run(federation.invite, "--count", "3", "--name", "mill").splitlines()
    ]
    assert len({code.secret for code in codes}) == 3
    assert {code.address for code in codes} == {"https://fl.example.org:9000"}
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(code.secret in stored for code in codes)
    for command, *arguments in (
        (federation.init,),
        (federation.invite, "--expires", "soon"),
        (federation.invite, "--count", "0"),
        (federation.invite, "--federation", "nowhere"),
        (federation.cloud, "--federation", "nowhere"),
        (federation.edge, "edge1_abc"),
        (federation.edge,),
    ):
        with pytest.raises(InputError):
            run(command, *arguments)


def test_members_survive_the_killing_of_both_servers(field):
    edge, codes = field.edge(), field.operator.invite(count=12)
    with ThreadPoolExecutor(4) as pool:
        enrolling = [pool.submit(Membership, field.home(), code) for code in codes]
        enrolling[0].result()
        field.cloud.kill()
        field.cloud.start()
    devices = [field.enter_context(future.result()) for future in enrolling]
    assert len({device.id for device in devices}) == 12
    session = devices[0].join()
    assert session.edge.id == edge.id
    edge.kill()
    edge.start()
    assert session.client.request("GET", "/v1/admission/challenges")
    assert run(federation.revoke, devices[0].name, "--federation", str(field.folder)).startswith("Revoked")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_cloud_that_cannot_write_says_so_and_resumes(field):
    import resource

    (code,), home, pid = field.operator.invite(), field.home(), field.cloud.process.pid
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        with pytest.raises(DiskFull, match="disk is full"):
            Membership(home, code, patience=0)
        assert field.operator.overview()["members"][-1]["state"] == "invited"
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
    with Membership(home, code) as device:
        assert device.join()


def test_every_file_is_private_and_a_folder_has_one_server(field):
    field.device().join()
    files = [path for path in field.base.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    with pytest.raises(InputError, match="Another process"):
        cloud_server(field.folder, port=0)


@pytest.mark.parametrize(
    "module, heavy",
    [
        ("deploy.members.membership", "starlette uvicorn sqlalchemy aiohttp"),
        ("deploy.members.serving", "aiohttp"),
        ("cli.federation", "cryptography urllib3 sqlalchemy"),
    ],
)
def test_imports_stay_light(module, heavy):
    script = f"import sys, tierfed.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not set(loaded.split()) & {"torch", "polars", "numpy", "scipy", *heavy.split()}

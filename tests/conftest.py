import os
from pathlib import Path

import pytest
from hypothesis import settings

# onnxruntime reads this when it is first imported; its API call would come too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, named by TIERFED_DATA."""
    folder = os.environ.get("TIERFED_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("the public data sets are absent: set TIERFED_DATA to their folder")
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Keeps tests away from the user's own privacy ledger."""
    monkeypatch.setenv("TIERFED_HOME", str(tmp_path_factory.mktemp("home")))

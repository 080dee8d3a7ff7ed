import json
import subprocess
import sys
from pathlib import Path

from programs import program


def test_the_factory_raises_an_alarm_with_its_cloud_gone():
    program("mosquitto")
    script = Path(__file__).parents[2] / "examples/factory/run.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    calm, alarm = (
        json.loads(line.partition(" ")[2]) for line in done.stdout.splitlines() if "south/alarm" in line
    )
    assert (calm["prediction"], alarm["prediction"], alarm["model"]) == ("normal", "anomaly", "presses")
    assert alarm["score"] > calm["score"]

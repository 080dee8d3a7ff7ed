"""From sensors to an alarm, on one machine and in about a minute. It needs mosquitto.

    python examples/factory/run.py

Three sites collect from OPC UA and MQTT, and learn together what a healthy press looks like, with no labels.
Then the cloud is killed, a bearing fails at one site, and that site raises the alarm by itself.
"""

import contextlib
import json
import os
import queue
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paho.mqtt import client as mqtt

HERE, SITES = Path(__file__).resolve().parent, ("north", "south", "east")
TIERFED = [sys.executable, "-m", "tierfed"]
PATIENCE = 300


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main(folder, stack):
    def start(command, ready=None):
        with (log := folder / f"{len(list(folder.glob('*.log')))}.log").open("w") as file:
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=file, stderr=file))
        stack.callback(process.kill)
        while ready and ready not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        return process

    def tierfed(line, *more):
        print("$ tierfed", line, flush=True)
        return [*TIERFED, *shlex.split(line), *more]

    def finish(line):
        return subprocess.check_output(tierfed(line), cwd=folder, text=True, timeout=PATIENCE)

    port, plc = free_port(), f"opc.tcp://127.0.0.1:{free_port()}"
    (folder / "mosquitto.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
    mosquitto = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    start([mosquitto or sys.exit("Install mosquitto first."), "-c", "mosquitto.conf"], ready="running")
    start([sys.executable, HERE / "plant.py", plc, str(port), folder], ready="presses are running")
    shutil.copy(HERE / "collect.toml", folder)
    for site in SITES:
        sources = (
            f"--mqtt mqtt://127.0.0.1:{port} --topics {site}/press --opcua {plc} --opcua-server-cert plc.der"
        )
        nodes = f"--nodes 'load=ns=2;s={site}.load' --nodes 'heat=ns=2;s={site}.heat'"
        line = f"collect collect.toml --store {site}.db {sources} {nodes} --predict {site} --publish {site}"
        start(tierfed(line), ready="signed and encrypted")

    finish(f"init --address https://127.0.0.1:{free_port()}")
    cloud = start(tierfed("cloud"), ready="listening at")
    for site in SITES:
        code = finish(f"invite --name {site}").strip()
        start(tierfed(f"device --home {site}", code, f"{site}.db"))
    time.sleep(5)  # For some more strokes of the presses.
    print(
        finish("retrain north.db --task anomaly --devices 3 --rounds 8 --every 1s --versions 2 --out presses")
    )
    cloud.kill()
    print("The cloud is gone.")

    alarms, watcher = queue.Queue(), mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    watcher.on_message = lambda client, userdata, message: alarms.put(
        (message.topic, json.loads(message.payload))
    )
    watcher.connect("127.0.0.1", port)
    watcher.subscribe("south/alarm", 1)
    watcher.loop_start()
    stack.callback(watcher.loop_stop)
    stack.callback(watcher.disconnect)
    for raised in (False, True):
        while (heard := alarms.get(timeout=PATIENCE))[1]["alarm"] != raised:
            pass
        print(heard[0], json.dumps(heard[1]))
        if not raised:
            print("A bearing fails in the south.")
            watcher.publish("south/wear", qos=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as processes:
        os.environ["TIERFED_HOME"] = scratch
        try:
            main(Path(scratch), processes)
        except Exception:
            for log in sorted(Path(scratch).glob("*.log")):
                print(log.read_text()[-2000:], file=sys.stderr)
            raise

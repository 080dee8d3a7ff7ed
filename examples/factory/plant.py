"""Three made-up presses. Their controllers speak OPC UA, and their vibration sensors MQTT.

    python plant.py OPCUA_URL MQTT_PORT FOLDER

It writes the server's certificate to FOLDER. A message to `SITE/wear` starts a bearing fault at that site.
"""

import asyncio
import json
import logging
import math
import random
import sys
import time
from pathlib import Path

from asyncua import Server, ua
from asyncua.crypto.cert_gen import setup_self_signed_certificate
from cryptography.x509.oid import ExtendedKeyUsageOID
from paho.mqtt import client as mqtt

SITES = ("north", "south", "east")


async def controllers(url, folder):
    server, key, certificate = Server(), folder / "plc-key.pem", folder / "plc.der"
    await server.init()
    uses = [ExtendedKeyUsageOID.SERVER_AUTH]
    await setup_self_signed_certificate(key, certificate, server.get_application_uri(), "localhost", uses, {})
    await server.load_certificate(certificate)
    await server.load_private_key(key)
    server.set_endpoint(url)
    server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
    space = await server.register_namespace("urn:factory")
    names = [f"{site}.{name}" for site in SITES for name in ("load", "heat")]
    return server, {n: await server.nodes.objects.add_variable(ua.NodeId(n, space), n, 0.0) for n in names}


async def main(url, port, folder):
    server, nodes = await controllers(url, Path(folder))
    worn, sensors, noise = set(), mqtt.Client(mqtt.CallbackAPIVersion.VERSION2), random.Random(0).gauss
    sensors.on_message = lambda client, userdata, message: worn.add(message.topic.split("/")[0])
    sensors.on_connect = lambda client, *_: client.subscribe("+/wear", 1)
    sensors.connect_async("127.0.0.1", int(port))
    sensors.loop_start()

    async def stroke():
        for phase, site in enumerate(SITES):
            now, wear = time.time(), site in worn
            load = 60 + 30 * math.sin(2 * now + phase)
            await nodes[f"{site}.load"].write_value(load + noise(0, 1))
            await nodes[f"{site}.heat"].write_value(35 + load / 4 + 25 * wear + noise(0, 0.3))
            reading = {
                "time": now,
                "vibration": load / 30 + 4 * wear + noise(0, 0.05),
                "current": load / 5 + noise(0, 0.2),
            }
            sensors.publish(f"{site}/press", json.dumps(reading), qos=1)

    await stroke()
    async with server:
        print("The presses are running.", flush=True)
        while True:
            await asyncio.gather(stroke(), asyncio.sleep(0.04))


if __name__ == "__main__":
    logging.getLogger("asyncua").setLevel(logging.ERROR)
    asyncio.run(main(*sys.argv[1:]))

"""The cloud holds the Paillier key, so no ciphertext may reach its own edge."""

import pytest
from deploy.crew import Crew
from reference import assert_same, fleet, mlp

import tierfed
from tierfed.deploy.device.agent import Agent
from tierfed.deploy.net.client import Client
from tierfed.privacy.wire import Refused
from tierfed.protocol.credentials import CLOUD
from tierfed.protocol.field.messages import Poll

DATA = fleet((40, 7, 23))
OPTIONS = {"rounds": 2, "batch_size": 8, "lr": 0.1, "aggregation": "paillier", "key_bits": 2048}


def test_devices_wait_for_a_separate_edge_and_send_nothing_when_they_land_at_the_cloud(tmp_path, monkeypatch):
    recipients, moved, request, send = [], [], Client.request, Agent._send

    def watched(client, method, path, body=None, *more, **options):
        if path == "/v1/work" and Poll.unframed(body)[1]:
            recipients.append(client.recipient)
        return request(client, method, path, body, *more, **options)

    def failing_over(agent, *given):
        if agent._outgoing and not moved:
            moved.append(agent.member.move(None, edge=CLOUD))
            with pytest.raises(Refused):
                send(agent, *given)
        return send(agent, *given)

    monkeypatch.setattr(Client, "request", watched)
    monkeypatch.setattr(Agent, "_send", failing_over)
    with Crew(tmp_path) as crew:
        for pair in DATA:
            crew.join(pair, allow="paillier")
        crew.federation.submit(DATA[0], model=mlp(), devices=3, **OPTIONS)
        assert "add an edge" in crew.until(lambda job: len(job["declined"]) == 3)["declined"]["site1"]
        edge = crew.edge()
        found = crew.finish(model=mlp())
    assert moved and set(recipients) == {edge.id}
    assert_same(found.model, tierfed.train(DATA, model=mlp(), **OPTIONS).model, 1e-5)

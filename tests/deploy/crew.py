"""Devices' agents in threads, for a real federation on loopback."""

import threading
import time

from deploy.field import Field

import tierfed
from tierfed.core.data_options import ReadOptions
from tierfed.core.policy import Policy
from tierfed.deploy.device.agent import Agent
from tierfed.deploy.device.holdings import OwnData
from tierfed.deploy.jobs import servers
from tierfed.learn.sources import as_source


class Crew(Field):
    def __init__(self, folder):
        super().__init__(
            folder, cloud=servers.cloud_extensions(), edge=servers.edge_extensions(in_cloud=True)
        )
        self.federation, self.agents, self.said = tierfed.Federation(self.folder), {}, {}

    def join(self, data, *, name=None, edge=None, **policy):
        name = name or f"site{len(self.agents) + 1}"
        said = self.said[name] = []
        holdings = OwnData(as_source(data), ReadOptions())
        agent = self.agents[name] = Agent(
            self.device(name=name, edge=edge), holdings, Policy(**policy), said.append
        )

        def work():
            try:
                agent.run()
            except tierfed.TierfedError as error:
                said.append(str(error))

        threading.Thread(target=work, daemon=True).start()
        self.callback(agent.stop)
        return agent

    def newest(self):
        return self.federation.status()["jobs"][-1]

    def until(self, condition):
        for _ in range(2400):
            if condition(job := self.newest()):
                return job
            time.sleep(0.05)
        raise AssertionError((job, self.said))

    def finish(self, **options):
        self.until(lambda job: job["state"] in ("done", "failed", "cancelled"))
        return self.federation.fetch(**options)

    def train(self, sample, **options):
        self.federation.submit(sample, **({"devices": len(self.agents)} | options))
        return self.finish(model=None if isinstance(options.get("model"), str) else options.get("model"))

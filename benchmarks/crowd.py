"""Many devices in one process, for `scale.py`. They speak the real protocol, with real masks, over real TLS.

Each sends a random vector where a device would train, and keeps its secrets in memory.
"""

import asyncio
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import uvloop

from tierfed.deploy.members.membership import Membership
from tierfed.deploy.net import errors
from tierfed.deploy.net.link import RemoteLink
from tierfed.privacy import masks
from tierfed.privacy.masks.messages import Inbox, Peers, Quorum, Survivors
from tierfed.protocol.credentials import Credential
from tierfed.protocol.field.messages import Order, Poll, Reply, Standing
from tierfed.protocol.field.patience import HEARTBEAT

_RANDOM = np.random.default_rng(0)
_parsed = functools.cache(Credential.from_bytes)


class Device:
    def __init__(self, member: Membership) -> None:
        self.member, site = member, member.join().edge
        self.link = RemoteLink(site.address, site.id, member.keyring)
        self.job, self.hold, self.rest, self.in_round = None, HEARTBEAT, 0.0, False
        self.finished = False  # With a round.
        self.acknowledged: list[float] = []  # Seconds from sending each round's update to its receipt.
        member.session.client.close()
        member._cloud.close()

    async def poll(self, reply: Reply | None = None, data: bytes = b"", **more: bool) -> tuple[Order, bytes]:
        poll = Poll(standing=Standing(job=self.job), reply=reply, hold=self.hold, **more).framed(data)
        order, data = Order.unframed(await self.link.request("POST", "/v1/work", poll, 60, patience=60))
        self.job, self.hold, self.rest = order.job, order.hold, order.rest
        return order, data

    def _answer(self, work, request: bytes) -> bytes:
        me = self.member
        if work.stage == masks.Stage.ADVERT:
            self._sum = masks.Device.join(masks.Roster.from_bytes(request), me.id, me.identity, joined=set())
            return self._sum.advert.to_bytes()
        if work.stage == masks.Stage.SHARES:
            enrolled = {peer.id: peer.key for peer in map(_parsed, work.credentials)}
            return self._sum.share(Peers.from_bytes(request), enrolled).to_bytes()
        if work.stage == masks.Stage.UPLOAD:
            length = work.ask.length
            vector = np.full(length, 2.0) if work.ask.statistics else _RANDOM.normal(0, 1e-3, length)
            return self._sum.upload(Inbox.from_bytes(request), vector, 1).to_bytes()
        if work.stage == masks.Stage.CONFIRM:
            return self._sum.confirm(Survivors.from_bytes(request)).to_bytes()
        return self._sum.reveal(Quorum.from_bytes(request)).to_bytes()

    async def run(self) -> None:
        reply, answer, update = None, b"", False
        while True:
            start, job = time.monotonic(), self.job
            try:  # An update asks for no work with its receipt, so that its wait is not a hold.
                order, data = await self.poll(reply, answer, only_beat=update)
            except errors.Unavailable:
                continue
            if order.receipt == "again":
                await asyncio.sleep(min(order.rest, HEARTBEAT))
                continue
            if update and order.receipt == "accepted":
                self.acknowledged.append(time.monotonic() - start)
            self.finished |= bool(reply and reply.stage == masks.Stage.REVEAL and self.in_round)
            reply, answer, update = None, b"", False
            if work := order.work:
                self.in_round |= not work.ask.statistics
                reply = Reply(step=work.ask.step, turn=work.turn, stage=work.stage)
                answer, update = self._answer(work, data[: work.request_size]), bool(work.model)
            elif order.job == job:
                await asyncio.sleep(order.rest)


def invite(operator, count: int) -> list[str]:
    return [code for start in range(0, count, 500) for code in operator.invite(count=min(500, count - start))]


def gather(folder, codes: list[str], threads: int) -> list[Device]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda n: Device(Membership(folder / f"d{n}", codes[n])), range(len(codes))))


def until(devices: list[Device], condition, pause: float = 1.0) -> None:
    """Run the devices until `condition` holds."""

    async def run() -> None:
        tasks = [asyncio.create_task(device.run()) for device in devices]
        while not await asyncio.to_thread(condition):
            for task in (await asyncio.wait(tasks, timeout=pause, return_when=asyncio.FIRST_EXCEPTION))[0]:
                task.result()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*(device.link.close() for device in devices))

    uvloop.run(run())

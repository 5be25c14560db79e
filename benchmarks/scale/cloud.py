"""Two servers on one database, the agents that follow them, and what an admin does meanwhile."""

import asyncio
import random
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks import servers
from benchmarks.measuring import BenchError
from benchmarks.scale import agents, blocks
from benchmarks.scale.agents import Agent, Shared
from benchmarks.scale.truth import Guest, Truth, knows, served_by
from benchmarks.scale.wire import Wire
from quantum.model import Host

SERVERS = 2


class Change(NamedTuple):
    """Seconds from sending the request."""

    answered: float
    own_host: float
    last_host: float
    hosts: int
    """How many had to hear of it."""


class Cloud:
    """Leaving it stops the servers. An agent that fails cancels the task that made it."""

    def __init__(self, folder: Path, database: str) -> None:
        self.agents: dict[str, Agent] = {}
        self.truth = Truth()
        self.servers: list[servers.Server] = []
        self.apis: list[Wire] = []
        self.random = random.Random(0)
        self.failure: BaseException | None = None
        self._folder, self._database = folder, database
        self._running = ExitStack()
        self._tasks: dict[Agent, asyncio.Task[None]] = {}
        self._shared = Shared()
        self._owner = asyncio.current_task()

    async def start_servers(self) -> None:
        self.servers, self.apis = [], []
        for _ in range(SERVERS):
            start = servers.quantum(self._folder / uuid.uuid4().hex, self._database, blocks.CONFIG)
            self.servers.append(server := self._running.enter_context(start))
            api = Wire(server.url, server.headers["X-Auth-Token"])
            self.apis.append(self._running.enter_context(closing(api)))

    async def stop(self) -> None:
        await self.disconnect(list(self._tasks))
        self._running.close()

    async def enrol(self, names: Sequence[str], *, network_hosts: bool = False) -> None:
        """Give each a token of its own, and register it."""
        kind = {"hypervisor": "libvirt", "switch": "ovs", "vif_type": "ovs", "bridge": "br-int"}
        for name in names:
            asked = {"token": {"role": "agent", "hosts": [name]}}
            token = (await self.apis[0].json("POST", "/tokens", asked))["token"]["secret"]
            host = Host(name=name, uplinks=blocks.UPLINKS, runs_services=True, **kind)  # type: ignore[arg-type]
            host = replace(host, port_filter=True, network_host=network_hosts)
            self.agents[name] = agent = Agent(host, token, self._shared)
            with closing(Wire(self.servers[-1].url, token)) as wire:
                await agent.register(wire)

    def connect(self) -> None:
        """All that are not connected, in the same instant, and half to each server."""
        for number, agent in enumerate(self.agents.values()):
            if agent not in self._tasks:
                task = self._tasks[agent] = agent.connect(self.servers[number % SERVERS].url)
                task.add_done_callback(self._ended)

    async def disconnect(self, some: Iterable[Agent]) -> None:
        tasks = [self._tasks.pop(agent) for agent in some]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def settle(self, some: Iterable[Agent] | None = None) -> None:
        for agent in self.agents.values() if some is None else some:
            await agent.until(lambda: agent.is_settled, "its state and its report")  # noqa: B023

    async def add_guest(self, api: Wire, like: Guest, host: str) -> Guest:
        name = like.dns_name and f"new{self.random.getrandbits(48)}"
        asked = blocks.asking_for(like.project_id, like.network_id, host, name)
        guest = blocks.as_guest((await api.json("POST", "/ports", {"port": asked}))["port"])
        self.truth.add(guest)
        return guest

    async def remove_guest(self, api: Wire, guest: Guest) -> None:
        await api.json("DELETE", f"/ports/{guest.id}")
        self.truth.remove(guest)

    async def come_and_go(self, like: Guest, host: str) -> tuple[Change, Change]:
        """Make a port and delete it, each through either server, and follow both to the hosts."""
        told = self._audience(like, host)
        began = time.perf_counter()
        guest = await self.add_guest(self.random.choice(self.apis), like, host)
        came = await self._follow(guest, told, began, exists=True)
        began = time.perf_counter()
        await self.remove_guest(self.random.choice(self.apis), guest)
        return came, await self._follow(guest, told, began, exists=False)

    async def check(self) -> None:
        """Every host must come to have just what was asked for."""
        for name, agent in self.agents.items():

            def faults(name: str = name, agent: Agent = agent) -> list[str]:
                return self.truth.faults(name, agent.state) if agent.state else ["state"]

            if wrong := faults():
                await agent.until(lambda: not faults(), f"the right {' and '.join(wrong)}")
            await asyncio.sleep(0)

    async def audit(self, some: Iterable[Agent]) -> None:
        """All that their changes add up to must be what a new agent would be given."""
        for agent in some:
            deadline = time.monotonic() + agents.PATIENCE_SECONDS
            with closing(Wire(self.random.choice(self.servers).url, agent.token)) as wire:
                while True:
                    whole = await agent.whole_state(wire)
                    if agent.state and whole == replace(agent.state, cursor=whole.cursor):
                        break
                    if time.monotonic() > deadline:
                        raise BenchError(f"Host {agent.host.name} has missed a change.")
                    await asyncio.sleep(0.1)

    def _audience(self, like: Guest, host: str) -> list[Agent]:
        """The hosts of its group, which carry its network too, and its network hosts."""
        names = {host, *(guest.host for guest in self.truth.in_group[like.group_id])}
        keepers = (agent for agent in self.agents.values() if agent.host.network_host)
        serving = (a for a in keepers if a.state and like.network_id in served_by(a.state))
        return [*(self.agents[name] for name in names), *serving]

    async def _follow(
        self, guest: Guest, told: Sequence[Agent], began: float, *, exists: bool
    ) -> Change:
        answered = time.perf_counter() - began

        async def heard(agent: Agent) -> float:
            await agent.until(lambda: knows(agent.state, guest) == exists, f"news of {guest}")
            return agent.heard_at - began

        seconds = dict(zip(told, await asyncio.gather(*map(heard, told)), strict=True))
        await self.settle(told)
        return Change(answered, seconds[self.agents[guest.host]], max(seconds.values()), len(told))

    def _ended(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and self.failure is None and self._owner:
            self.failure = task.exception()
            self._owner.cancel()

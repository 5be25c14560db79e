"""Fills the cloud, and does to it each thing that is measured."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import click
import psycopg

from benchmarks.measuring import BenchError, Timing, cpu_seconds, memory_mib
from benchmarks.scale import agents, blocks
from benchmarks.scale.blocks import Shape
from benchmarks.scale.cloud import Change, Cloud
from benchmarks.scale.truth import Guest, served_by
from benchmarks.scale.wire import Refused

AFRESH = "All agents start with no state"
RESTART = "All return to restarted servers"
LOSS = "A network host is lost"

_PROBE_SECONDS = 0.05
_READS_A_WRITE = 4
_AWAY_CHANGES = 20
_STILL_HAS = "SELECT 1 FROM bindings WHERE host = %s LIMIT 1"
_BACKDATE = """
    UPDATE agents SET steady_since = 0, heard_at = CASE host WHEN %s THEN 0 ELSE heard_at END
    WHERE network_host"""


class Effort(NamedTuple):
    """Seconds. The last three are CPU time."""

    elapsed: float
    servers: float
    database: float
    simulator: float

    @property
    def cpu(self) -> float:
        return self.servers + self.database


class Churn(NamedTuple):
    ports: int
    creates: list[Change]
    """On a host that has the network already."""
    changes: list[Change]
    effort: Effort


class Storm(NamedTuple):
    effort: Effort
    reads: Timing
    writes: Timing
    worst_ms: float
    errors: int
    retries: int
    """Of agents' requests, which they sent again."""


class Figures(NamedTuple):
    agents: int
    networks: int
    small: Churn
    large: Churn
    idle: Effort
    storms: dict[str, Storm]
    small_mib: float
    memory_mib: list[float]
    """The servers', after each round."""


class Stages:
    def __init__(self, cloud: Cloud, db: psycopg.Connection[Any], database_pid: int) -> None:
        self._cloud = cloud
        self._db = db
        self._database_pid = database_pid
        self._guests: list[Guest] = []
        self._began = time.monotonic()

    async def run(self, shape: Shape, pairs: int, rounds: int, idle_seconds: float) -> Figures:
        await self.first_block(shape)
        await self.churn(pairs // 5 + 1)  # Lets the servers prepare their statements.
        small = await self.churn(pairs // 2 + 1)
        small_mib = self._memory_mib()
        await self.other_blocks(shape)
        storms = {AFRESH: await self.start_afresh()}
        large = await self.churn(pairs)
        self._say("Idling")
        idle = await self._effort(lambda: asyncio.sleep(idle_seconds))
        memory = [await self.round(pairs // 10 + 1) for _ in range(rounds)]
        storms[RESTART] = await self.restart_servers()
        storms[LOSS] = await self.lose_network_host()
        self._say("Done")
        networks = len({guest.network_id for guest in self._guests})
        hosts = shape.hosts + shape.network_hosts
        return Figures(hosts, networks, small, large, idle, storms, small_mib, memory)

    async def first_block(self, shape: Shape) -> None:
        self._say("Building the first block")
        cloud = self._cloud
        await cloud.enrol([f"keeper{n}" for n in range(shape.network_hosts)], network_hosts=True)
        await cloud.enrol(shape.hosts_of(0))
        cloud.connect()
        self._add(await blocks.build_first(cloud.apis[0], shape))
        await cloud.check()
        await cloud.settle()
        self._db.execute("ANALYZE")

    async def other_blocks(self, shape: Shape) -> None:
        self._say(f"Copying it {shape.blocks - 1} times")
        cloud = self._cloud
        await cloud.audit(cloud.agents.values())
        connected = list(cloud.agents.values())
        await cloud.enrol([blocks.host_name(n) for n in range(shape.spread, shape.hosts)])
        await cloud.disconnect(connected)
        self._add(blocks.copy_first(self._db, shape, self._guests))
        # PostgreSQL would have done these by itself, as such a cloud grew.
        self._db.execute("VACUUM ANALYZE")
        self._db.execute("CHECKPOINT")

    async def start_afresh(self) -> Storm:
        self._say("Starting every agent")
        for agent in self._cloud.agents.values():
            agent.state = None
        return await self._storm(self._all_connect)

    async def churn(self, pairs: int) -> Churn:
        """Every fourth port goes to any host at all, which may need its network and router too."""
        self._say(f"Making and deleting {pairs} ports among {len(self._guests):,}")
        cloud, creates, changes = self._cloud, list[Change](), list[Change]()
        hosts = [name for name, agent in cloud.agents.items() if not agent.host.network_host]

        async def work() -> None:
            for number in range(pairs):
                like, anywhere = cloud.random.choice(self._guests), number % 4 == 3
                host = cloud.random.choice(hosts) if anywhere else like.host
                came, went = await cloud.come_and_go(like, host)
                changes.extend((came, went))
                creates.extend([] if anywhere else [came])

        return Churn(len(self._guests), creates, changes, await self._effort(work))

    async def round(self, pairs: int) -> float:
        """Changes, a reconnection and some whole states. Gives the servers' memory after them."""
        cloud, everyone = self._cloud, list(self._cloud.agents.values())
        await self.churn(pairs)
        await cloud.disconnect(everyone)
        await self._all_connect()
        await cloud.audit([everyone[0], *cloud.random.sample(everyone, len(everyone) // 50 + 1)])
        return self._memory_mib()

    async def restart_servers(self) -> Storm:
        self._say("Restarting both servers")
        cloud = self._cloud
        await cloud.stop()
        await cloud.start_servers()
        for like in cloud.random.choices(self._guests, k=min(_AWAY_CHANGES, len(cloud.agents))):
            await cloud.add_guest(cloud.apis[0], like, like.host)
        return await self._storm(self._all_connect)

    async def lose_network_host(self) -> Storm:
        """Its last heartbeat is dated back, to spare the wait for its time-out."""
        self._say("Losing a network host")
        cloud = self._cloud
        lost, *others = (agent for agent in cloud.agents.values() if agent.host.network_host)
        await cloud.disconnect([lost])
        del cloud.agents[lost.host.name]
        wanted = set().union(*(served_by(a.state) for a in (lost, *others) if a.state))

        async def until_others_serve() -> None:
            deadline = time.monotonic() + agents.PATIENCE_SECONDS
            self._db.execute(_BACKDATE, [lost.host.name])
            others[0].report_now()
            while wanted - set().union(*(served_by(a.state) for a in others if a.state)) or any(
                self._db.execute(_STILL_HAS, [lost.host.name])
            ):
                if time.monotonic() > deadline:
                    raise BenchError("The lost host's networks and routers did not all move.")
                await asyncio.sleep(0.25)
            await cloud.settle()

        storm = await self._storm(until_others_serve)
        await cloud.audit(others)
        return storm

    async def _all_connect(self) -> None:
        self._cloud.connect()
        await self._cloud.settle()

    async def _storm(self, work: Callable[[], Awaitable[None]]) -> Storm:
        """Use the API throughout, through each server in turn. Then check every host."""
        cloud, over = self._cloud, asyncio.Event()
        reads, writes, errors = list[float](), list[float](), list[Refused]()
        retries = sum(agent.retries for agent in cloud.agents.values())

        async def use_the_api() -> None:
            made = None
            for number in itertools.count():
                api, like = cloud.apis[number % len(cloud.apis)], cloud.random.choice(self._guests)
                is_read, began = number % (_READS_A_WRITE + 1), time.perf_counter()
                try:
                    if is_read:
                        await api.json("GET", f"/ports/{like.id}")
                    elif made:
                        await cloud.remove_guest(api, made)
                        made = None
                    else:
                        made = await cloud.add_guest(api, like, like.host)
                except Refused as error:
                    errors.append(error)
                (reads if is_read else writes).append(time.perf_counter() - began)
                if over.is_set() and reads:
                    return
                await asyncio.sleep(_PROBE_SECONDS)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(use_the_api())
            effort = await self._effort(work)
            over.set()
        await cloud.check()
        retries = sum(agent.retries for agent in cloud.agents.values()) - retries
        worst = max(*reads, *writes) * 1000
        return Storm(effort, Timing.of(reads), Timing.of(writes), worst, len(errors), retries)

    async def _effort(self, work: Callable[[], Awaitable[None]]) -> Effort:
        def clocks() -> tuple[float, ...]:
            servers = cpu_seconds(server.api_pid for server in self._cloud.servers)
            database = cpu_seconds([self._database_pid])
            return time.perf_counter(), servers, database, time.process_time()

        before = clocks()
        await work()
        return Effort(*(now - then for now, then in zip(clocks(), before, strict=True)))

    def _memory_mib(self) -> float:
        return memory_mib(server.api_pid for server in self._cloud.servers)

    def _add(self, guests: list[Guest]) -> None:
        self._guests += guests
        for guest in guests:
            self._cloud.truth.add(guest)

    def _say(self, doing: str) -> None:
        click.echo(f"[{time.monotonic() - self._began:3.0f} s] {doing}...", err=True)

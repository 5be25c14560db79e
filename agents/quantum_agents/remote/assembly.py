"""Puts a remote agent together."""

from collections.abc import Mapping

from quantum.client import Client
from quantum.config import Config
from quantum.model import Host
from quantum.vif import RemoteDriver, VifDriver
from quantum_agents.drivers import OTHER_DRIVERS
from quantum_agents.greeting import Greeting
from quantum_agents.remote.loop import EVERY_HOST, RemoteAgent
from quantum_agents.settings import AgentSettings

_NO_SWITCH = "none"


class _Settings(AgentSettings, frozen=True):
    host: str = EVERY_HOST
    switch: str = _NO_SWITCH


def assemble_remote(
    config: Config,
    driver: RemoteDriver,
    drivers: Mapping[str, VifDriver],
    client: Client,
    greeting: Greeting,
) -> RemoteAgent:
    settings = config.section("agent", _Settings)
    name = settings.hypervisor
    if settings.switch != _NO_SWITCH or settings.uplinks:
        raise config.error(
            "agent",
            "uplinks" if settings.uplinks else "switch",
            f"the hosts of '{name}' have their own switches, which [{name}] names. "
            "Remove switch and uplinks from [agent].",
        )
    for key in ("tunnel_address", "network_host"):
        if getattr(settings, key):
            raise config.error("agent", key, f"only a Linux host can have it. Remove {key}.")
    config.refuse_other_sections("agent", [name])
    host = Host(
        name=settings.host,
        hypervisor=name,
        other_drivers=OTHER_DRIVERS,
        switch=name,
        vif_type=name,
        uplinks=dict(driver.uplinks()),
    )
    return RemoteAgent(host, driver, drivers, client, folder=settings.state_dir, greeting=greeting)

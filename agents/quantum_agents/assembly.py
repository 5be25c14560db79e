"""Puts an agent together from its config file."""

import random
from collections.abc import Callable
from pathlib import Path

from quantum import loader
from quantum.cli.logs import Level, start_logging
from quantum.client import Client
from quantum.config import Config
from quantum.errors import ConfigError, LoadError
from quantum.model import Host
from quantum.vif import RemoteDriver
from quantum_agents.dhcp import Dhcp, DhcpSettings
from quantum_agents.drivers import OTHER_DRIVERS, load_drivers
from quantum_agents.gateway import Gateways
from quantum_agents.greeting import Greeting
from quantum_agents.loop import Agent
from quantum_agents.metadata import Metadata
from quantum_agents.remote.assembly import assemble_remote
from quantum_agents.remote.loop import RemoteAgent
from quantum_agents.server import SILENCE_SECONDS
from quantum_agents.service import Service, Surroundings
from quantum_agents.settings import AgentSettings
from quantum_agents.store import Store
from quantum_agents.switch import Switch
from quantum_agents.takeover import Takeover


def assemble(
    path: Path,
    say: Callable[[str], None],
    start_log: Callable[[Level, set[str]], None] = start_logging,
) -> Agent | RemoteAgent:
    config = Config.read(path)
    settings = config.section("agent", AgentSettings)
    start_log(settings.log_level, config.secrets)
    drivers = load_drivers(config, settings.hypervisor)
    greeting = Greeting(say)
    if isinstance(driver := drivers[settings.hypervisor], RemoteDriver):
        return assemble_remote(config, driver, drivers, _client(path, config, settings), greeting)
    switch = load_switch(config, settings)
    client = _client(path, config, settings)
    offer = switch.offer()
    host = Host(
        name=settings.host,
        hypervisor=settings.hypervisor,
        other_drivers=OTHER_DRIVERS,
        switch=settings.switch,
        uplinks=dict(switch.uplinks),
        vif_type=offer.vif_type,
        bridge=offer.bridge,
        bridges=offer.bridges,
        vif_details=offer.vif_details,
        tunnel_address=switch.tunnel_address,
        runs_services=True,
        port_filter=switch.filters,
        network_host=settings.network_host,
    )
    store = store_of(settings, switch)
    dhcp = config.section("dhcp", DhcpSettings)

    def services(around: Surroundings) -> list[Service]:
        serving = [Dhcp(around, dhcp), Gateways(around)]
        return [Takeover(around), *serving, Metadata(around, serving)]

    return Agent(host, switch, drivers, client, store, services, greeting)


def load_switch(config: Config, settings: AgentSettings) -> Switch:
    try:
        kind: type[Switch] = loader.load(loader.SWITCHES, settings.switch, Switch)
    except LoadError as error:
        raise config.error("agent", "switch", str(error)) from None
    config.refuse_other_sections("agent", ["dhcp", settings.switch, settings.hypervisor])
    uplinks = {name: str(device) for name, device in settings.uplinks.items()}
    tunnel_address = str(settings.tunnel_address or "")
    return kind(config.section(settings.switch, kind.Settings), uplinks, tunnel_address)


def store_of(settings: AgentSettings, switch: Switch) -> Store:
    set_up = f"{settings.switch} {switch.offer().bridge or ''}".strip()
    return Store(settings.state_dir, settings.host, set_up)


def trust(path: Path, settings: AgentSettings) -> Path | str | None:
    """The certificate to trust, by the config at `path`."""
    ca = settings.ca_certificate
    return path.parent / Path(ca).expanduser() if ca and "-----BEGIN" not in ca else ca or None


def _client(path: Path, config: Config, settings: AgentSettings) -> Client:
    urls = list(settings.server)
    random.Random(settings.host).shuffle(urls)  # So that hosts spread over the servers.
    try:
        return Client(urls, settings.token, ca=trust(path, settings), timeout=SILENCE_SECONDS)
    except ConfigError as error:
        raise config.error("agent", None, str(error)) from None

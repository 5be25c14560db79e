"""What is checked, and in what order. One failure hides no other that could be looked for."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from quantum.config import Config
from quantum.errors import ConfigError, QuantumError
from quantum.hints import one_line
from quantum.model.hoststate import HostState
from quantum.vif import RemoteDriver, VifDriver
from quantum_agents import assembly
from quantum_agents.doctor import firewalls, kernel
from quantum_agents.doctor.servers import Servers
from quantum_agents.drivers import Unavailable, load_drivers
from quantum_agents.findings import Finding, judged
from quantum_agents.settings import AgentSettings
from quantum_agents.store import Store
from quantum_agents.switch import Switch
from quantum_agents.switches import local, programs

_USUAL_MTU = 1500
_OF_A_HOST = "kernel", "switch", "uplinks", "mtu", "networks", "firewalls"


def planned(switch: str | None, uplinks: Sequence[str]) -> Config:
    """The config of a host that has none yet."""
    given = {"switch": switch or "linuxbridge", "uplinks": ", ".join(uplinks)}
    lines = (f"{key} = {one_line(value)}\n" for key, value in given.items())
    config = Config("[agent]\nserver = none\ntoken = none\n" + "".join(lines))
    try:
        assembly.load_switch(config, config.section("agent", AgentSettings))
    except ConfigError as error:
        raise ConfigError(str(error).partition("[agent]")[2].lstrip(": ")) from None
    return config


def examine(source: Path | Config, mtu: int | None) -> Iterator[Finding]:
    if isinstance(source, Config):
        yield Finding("config", "not checked", "There is none. `quantum host config` prints one.")
        yield Finding("server", "not checked", "No config names one.")
        settings = source.section("agent", AgentSettings)
        yield from _host(settings, assembly.load_switch(source, settings), HostState(), mtu)
        return
    try:
        # This refuses what the agent would, and starts nothing.
        assembly.assemble(source, print, start_log=lambda *_: None)
    except QuantumError as error:
        yield Finding("config", "failed", str(error))
        yield from _skipped(("server", "programs", *_OF_A_HOST), "It depends on the config.")
        return
    yield Finding("config", "passed", str(source))
    if source.stat().st_mode & 0o007:
        mend = f"Run `chmod 600 {shlex.quote(str(source))}`."
        yield Finding("config", "warning", f"It holds a token, and every user can read it. {mend}")
    config = Config.read(source)
    settings = config.section("agent", AgentSettings)
    driver = load_drivers(config, settings.hypervisor)[settings.hypervisor]
    if isinstance(driver, RemoteDriver):
        servers = Servers(source, settings, config.peek("agent", "host"))
        yield from servers.examine()
        yield from _apart("state", partial(_state, Store(settings.state_dir, "")))
        yield from _hypervisor(driver, servers.hosts)
        if mtu:
            yield Finding("mtu", "not checked", "The hypervisor's switches are its own.")
        return
    servers, switch = (
        Servers(source, settings, settings.host),
        assembly.load_switch(config, settings),
    )
    yield from servers.examine()
    store = assembly.store_of(settings, switch)
    yield from _apart("state", partial(_state, store))
    yield _driver(settings.hypervisor, driver)
    yield from _host(settings, switch, servers.state or store.saved or HostState(), mtu)
    yield _agent(registered=servers.state is not None)


def _host(
    settings: AgentSettings, switch: Switch, state: HostState, mtu: int | None
) -> Iterator[Finding]:
    needed = ["ip", "nft", "dnsmasq", "conntrack", *switch.programs]
    needed += ["keepalived"] if settings.network_host else []
    yield from judged("programs", map(programs.lack, needed), ", ".join(needed))
    if fault := local.lack_of_rights():
        yield Finding("rights", "failed", fault)
        yield from _skipped(_OF_A_HOST, "It takes root.")
        return
    host = local.Local(switch.uplinks)
    host.links.open()
    host.links.catch_up()
    networks = [*state.networks.values()]
    yield from _apart("kernel", partial(kernel.examine, switch, networks))
    yield from _apart("switch", partial(switch.examine, networks))
    yield from _mtu(host, switch, mtu)
    if programs.lack("nft"):
        yield from _skipped(["firewalls"], "It takes `nft`.")
    else:
        yield from _apart("firewalls", partial(firewalls.examine, switch))


def _mtu(host: local.Local, switch: Switch, wanted: int | None) -> Iterator[Finding]:
    used = [
        link
        for link in host.links.by_name.values()
        if link.name in switch.uplinks.values() or switch.tunnel_address in link.addresses
    ]
    least = wanted or _USUAL_MTU
    small = [link for link in used if link.mtu < least]
    for link in small:
        need = "--mtu asks for" if wanted else "networks need by default"
        yield Finding(
            "mtu",
            "failed" if wanted else "warning",
            f"{link.name} has MTU {link.mtu}, below the {least} that {need}. Run "
            f"`{shlex.join(['ip', 'link', 'set', link.name, 'mtu', str(least)])}`, and keep that "
            "in the host's network config.",
        )
    if not used:
        yield from _skipped(["mtu"], "There is no device to look at.")
    elif not small:
        yield Finding("mtu", "passed", ", ".join(f"{link.name} {link.mtu}" for link in used))


def _state(store: Store) -> Iterator[Finding]:
    store.check()
    if store.problem:
        yield Finding("state", "warning", f"{store.problem} The agent then writes it anew.")
    else:
        yield Finding("state", "passed", str(store.path.parent))


def _driver(name: str, driver: VifDriver) -> Finding:
    if isinstance(driver, Unavailable):
        return Finding("hypervisor", "warning", f"`quantum plug` cannot work here. {driver.reason}")
    return Finding("hypervisor", "passed", f"The driver '{name}' has what it needs.")


def _hypervisor(driver: RemoteDriver, hosts: Sequence[str]) -> Iterator[Finding]:
    def read(host: str) -> Iterator[Finding]:
        yield Finding("hypervisor", "passed", f"{host} shows {len(driver.nics(host))} NIC(s).")

    if not hosts:
        yield from _skipped(["hypervisor"], "Only the server can say which hosts to ask about.")
    with closing(driver):
        for host in hosts:
            yield from _apart("hypervisor", partial(read, host))


def _agent(*, registered: bool) -> Finding:
    if local.is_claimed():
        return Finding("agent", "passed", "It is running.")
    mend = "Run `systemctl enable --now quantum-agent`."
    if registered:
        return Finding("agent", "failed", f"It is not running, so no new port is wired. {mend}")
    return Finding("agent", "warning", f"It is not running. {mend}")


def _apart(check: str, look: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from look()
    except (QuantumError, OSError) as error:
        yield Finding(check, "failed", str(error))


def _skipped(checks: Iterable[str], why: str) -> Iterator[Finding]:
    return (Finding(check, "not checked", why) for check in checks)

"""`quantum lab`. Each command imports what it needs, so that `quantum --help` stays quick."""

import os
import re
import shlex
import signal
import sys
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from quantum.hints import nearest, shown
from quantum.lab import shell
from quantum.lab.errors import LabError

if TYPE_CHECKING:
    from quantum.lab.cloud import Lab
    from quantum.lab.guests import AnyGuest
    from quantum.lab.machines import Machine
    from quantum.lab.places import Part

_switch = click.option(
    "--switch",
    type=click.Choice(["ovs", "linuxbridge"]),
    help="The hosts' switch. By default, the first that this machine can run.",
)
_datapath = click.option(
    "--datapath",
    type=click.Choice(["system", "netdev"]),
    help="Open vSwitch's datapath: the kernel's (the default, if it has one) or userspace.",
)
_project = click.option(
    "--project", default="admin", show_default=True, help="Any name: a new one is a new project."
)
_PUBLIC_KEY = re.compile(r"(^|\s)(sk-)?(ssh|ecdsa)-\S+\s+AAAA")


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        if os.geteuid() != 0:
            again = f"{shell.program(sudo=True)} {shlex.join(sys.argv[1:])}"
            raise LabError(f"The lab makes network namespaces, which takes root. Run:\n  {again}")
        # So that whatever is half made is undone, as it is on Ctrl-C.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
        return super().invoke(ctx)


class _Group(click.Group):
    command_class = _Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Group)
def lab() -> None:
    """Run a small cloud in network namespaces.

    A lab lives in the folder QUANTUM_LAB, by default /run/quantum-lab. It needs root, and never
    touches this machine's own network.
    """


@lab.command()
@_switch
@_datapath
def demo(switch: str | None, datapath: str | None) -> None:
    """Show isolated networks and a gateway at work, in a lab of its own."""
    from quantum.lab.demo import run

    sys.exit(0 if run(switch, datapath) else 1)


@lab.command()
@click.option("--hosts", default=2, show_default=True, help="How many hosts to start.")
@_switch
@_datapath
@click.option("--plugin", help="The server's first plugin: basic_vlan, or vxlan with no VLANs.")
@click.option(
    "--network-hosts",
    metavar="HOST,...",
    help="The hosts that are network hosts, or `none`. By default all are.",
)
def up(
    hosts: int,
    switch: str | None,
    datapath: str | None,
    plugin: str | None,
    network_hosts: str | None,
) -> None:
    """Start a server and hosts, with a trunk and the external network `public`."""
    from quantum.lab import folder, views
    from quantum.lab.cloud import Lab
    from quantum.lab.machines import MAX_HOSTS

    if network_hosts is None:
        chosen = [f"host{n}" for n in range(1, min(hosts, MAX_HOSTS) + 1)]
    else:
        chosen = [] if network_hosts == "none" else [n.strip() for n in network_hosts.split(",")]
    started = Lab.up(
        folder.chosen(),
        hosts=hosts,
        switch=switch,
        datapath=datapath,
        plugin=plugin,
        network_hosts=chosen,
        public=True,
        detach=True,
    )
    click.echo(views.summary(started))
    steps = shell.next_steps(hosts=hosts)
    click.echo("\nTry:\n" + "\n".join(f"  {line}" for line in steps))


@lab.command()
@click.argument("name")
@click.argument("cidrs", metavar="CIDR...", nargs=-1, required=True)
def network(name: str, cidrs: tuple[str, ...]) -> None:
    """Make a network with a subnet for each CIDR, and print its id."""
    running = _running()
    if running.api.list("network", name=name):
        raise click.ClickException(f"The lab has a network named {name!r}. Choose another name.")
    click.echo(running.network(*cidrs, name=name)["id"])


@lab.command()
@click.argument("name")
@click.option("--host", required=True, help="host1, host2...")
@click.option(
    "--network",
    "networks",
    multiple=True,
    help="A network's name or id, once for each NIC. By default, the plugin chooses.",
)
@click.option("--port", "ports", multiple=True, help="A port to use, instead of making one.")
@_project
@click.option(
    "--ssh-key",
    "key_files",
    type=click.File("rb"),
    multiple=True,
    metavar="FILE",
    help="Run an ssh server in the guest, which lets these public keys in as root.",
)
@click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    help="Seconds to wait for the port to be ACTIVE.",
)
def boot(
    name: str,
    host: str,
    networks: tuple[str, ...],
    ports: tuple[str, ...],
    project: str,
    key_files: tuple[BinaryIO, ...],
    timeout: int,
) -> None:
    """Boot a guest, and print its addresses."""
    from quantum.cli.plug import keys_in

    if networks and ports:
        raise click.UsageError("Give --network or --port, not both: a port has its network.")
    keys = [key for file in key_files for key in keys_in(file)]
    if odd := next((key for key in keys if not _PUBLIC_KEY.search(key)), None):
        raise click.UsageError(f"{shown(odd)} is not a public key. Give --ssh-key a .pub file.")
    found = _running()
    where = found.host(host)
    kind = "port" if ports else "network"
    on = [_resource(found, kind, wanted, project=project) for wanted in ports or networks]
    if ports and _was_given("project") and any(port["project_id"] != project for port in on):
        raise click.UsageError("The port is another project's. Leave --project out.")
    guest = found.guest(on or None, where, name, project_id=project, ssh_keys=keys, seconds=timeout)
    for address in (addresses := [each for nic in guest.interfaces for each in nic.addresses]):
        click.echo(address)
    if not addresses:
        click.echo(f"{name} is wired, but its port has no address.", err=True)


@lab.command()
@click.argument("networks", metavar="NETWORK...", nargs=-1, required=True)
@click.option(
    "--mode",
    type=click.Choice(["distributed", "single", "ha"]),
    default="distributed",
    show_default=True,
    help="On every host, on one network host, or on one with a standby.",
)
def router(networks: tuple[str, ...], mode: str) -> None:
    """Make a router between networks and `public`, and print its id."""
    found = _running()
    joined = [_resource(found, "network", name, "it") for name in dict.fromkeys(networks)]
    click.echo(found.router(*joined, distributed=mode == "distributed", ha=mode == "ha")["id"])


@lab.command()
@click.argument("name", metavar="GUEST")
def expose(name: str) -> None:
    """Give a guest a floating IP, and print it. Its network needs a router. See also `allow`."""
    found = _running()
    click.echo(found.floating_ip(_guest(found, name)))


@lab.command()
@click.argument("protocol")
@click.argument("ports", required=False)
@click.option("--from", "source", metavar="CIDR", help="By default, anywhere.")
@_project
def allow(protocol: str, ports: str | None, source: str | None, project: str) -> None:
    """Let connections in to guests, by a rule in a project's default security group.

    PROTOCOL is tcp, udp, icmp, another name, or any. PORTS is like 22 or 8000-8080.
    """
    span = None
    if protocol.isdigit():
        raise click.UsageError(f"Name the protocol before a port, as in `allow tcp {protocol}`.")
    if ports is not None:
        if not (ends := re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", ports)):
            raise click.UsageError(f"PORTS is like 22 or 8000-8080, not {shown(ports)}.")
        if protocol not in ("tcp", "udp", "sctp"):
            raise click.UsageError("Only tcp, udp and sctp have ports. Leave PORTS out.")
        span = int(ends[1]), int(ends[2] or ends[1])
    _running().allow(None if protocol == "any" else protocol, span, source, project)


@lab.command()
@click.argument("name", metavar="GUEST")
@click.option("--host", required=True, help="host1, host2...")
def move(name: str, host: str) -> None:
    """Move a running guest to another host, with its connections."""
    from quantum.lab.guests import Guest

    found = _running()
    if not isinstance(guest := _guest(found, name), Guest):
        raise LabError(f"{name} is cabled to the trunk, and is on no host.")
    guest.move(found.host(host))


@lab.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("place")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def execute(place: str, command: tuple[str, ...]) -> None:
    """Run a command, or else a shell, in a guest or another place.

    PLACE is a guest's name, host1..hostN, outside, server, trunk, public or management.
    """
    from quantum.lab.commands import become

    command = command[1:] if command[:1] == ("--",) else command
    become(_running().place(place), command or [os.getenv("SHELL") or "sh"])


_OTHER_CLOUDS = (
    "QUANTUM_CA OS_CLOUD OS_CACERT OS_REGION_NAME OS_ENDPOINT OS_NETWORK_ENDPOINT_OVERRIDE "
    "OS_IDENTITY_API_VERSION OS_AUTH_TOKEN OS_USERNAME OS_USER_ID OS_PASSWORD OS_SYSTEM_SCOPE "
    "OS_PROJECT_ID OS_PROJECT_NAME OS_TENANT_ID OS_TENANT_NAME OS_DOMAIN_NAME "
    "OS_PROJECT_DOMAIN_ID OS_PROJECT_DOMAIN_NAME OS_USER_DOMAIN_ID OS_USER_DOMAIN_NAME "
    "OS_APPLICATION_CREDENTIAL_ID OS_APPLICATION_CREDENTIAL_NAME OS_APPLICATION_CREDENTIAL_SECRET"
)


@lab.command()
def env() -> None:
    """Print shell exports for `quantum`, `openstack` and OpenTofu.

    Use it as: eval "$(quantum lab env)"
    """
    found = _running()
    exports = {
        "QUANTUM_LAB": str(found.folder),
        "QUANTUM_URL": found.url,
        "QUANTUM_TOKEN": found.token,
        "OS_AUTH_TYPE": "v3token",
        "OS_AUTH_URL": f"{found.url}/identity/v3",
        "OS_DOMAIN_ID": "default",
        "OS_TOKEN": found.token,
    }
    # What is left from a real cloud would send clients there, or its password here.
    click.echo(f"unset {_OTHER_CLOUDS}")
    for name, value in exports.items():
        click.echo(f"export {name}={shlex.quote(value)}")


@lab.command()
def status() -> None:
    """List the machines, their parts and the guests."""
    from quantum.lab import views

    views.print_status(_running())


@lab.command()
@click.argument("machine")
@click.argument("part", required=False)
def logs(machine: str, part: str | None) -> None:
    """Print the log of the server, a host's agent, or another part."""
    found = _machine(_running(), machine)
    click.echo((found.part(part) if part else found.daemon).log.read_bytes(), nl=False)


_kill = click.option("--kill", is_flag=True, help="End a PART by SIGKILL, not SIGTERM.")


@lab.command()
@click.argument("place")
@click.argument("part", required=False)
@_kill
def stop(place: str, part: str | None, kill: bool) -> None:
    """Switch off a machine or a guest, or stop one part of a machine.

    A host's parts are agent, ovsdb-server and ovs-vswitchd. The server's is server.
    """
    _stop(_target(place, part), kill)


@lab.command()
@click.argument("place")
@click.argument("part", required=False)
def start(place: str, part: str | None) -> None:
    """Start what `stop` stopped."""
    _target(place, part, starting=True).start()


@lab.command()
@click.argument("place")
@click.argument("part", required=False)
@_kill
def restart(place: str, part: str | None, kill: bool) -> None:
    """Stop, then start. A host keeps its disk, and its guests stay off."""
    target = _target(place, part, starting=True)
    _stop(target, kill)
    target.start()


@lab.command()
@click.argument("names", metavar="GUEST...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove guests, and the ports that `boot` made for them."""
    found = _running()
    for guest in [_guest(found, name) for name in dict.fromkeys(names)]:
        guest.remove()


@lab.command()
def down() -> None:
    """End the lab, and remove all that it made."""
    from quantum.lab import folder
    from quantum.lab.cloud import Lab

    if found := Lab.find(path := folder.chosen()):
        found.down()
    click.echo("The lab is down." if found else f"There is no lab in {path}.")


def _running() -> "Lab":
    from quantum.lab import folder
    from quantum.lab.cloud import Lab

    found = Lab.find(path := folder.chosen())
    if not found:
        raise LabError(f"There is no lab in {path}. Run `quantum lab up`, or set QUANTUM_LAB.")
    if not found.running:
        raise LabError(
            f"The lab in {path} has ended. `quantum lab up` starts a new one, and "
            "`quantum lab down` removes its files."
        )
    return found


def _was_given(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is not click.core.ParameterSource.DEFAULT


def _resource(
    lab: "Lab", kind: str, wanted: str, taker: str = "", project: str = ""
) -> dict[str, Any]:
    """The one network or port with this id or name. Of namesakes, the project's own come first."""
    known: list[dict[str, Any]] = lab.api.list(kind)
    named = [one for one in known if one["name"] == wanted]
    matches = [one for one in known if one["id"] == wanted]
    matches = matches or [one for one in named if one["project_id"] == project] or named
    if len(matches) == 1:
        return matches[0]
    problem = f"Several {kind}s are named" if matches else f"There is no {kind}"
    choices = "".join(f"\n  {one['id']}  {one['name']}" for one in matches or known)
    mend = f" Give {taker or '--' + kind} one of these:{choices}" if choices else ""
    raise LabError(f"{problem} {shown(wanted)}.{mend}")


def _guest(lab: "Lab", name: str) -> "AnyGuest":
    guests = {guest.name: guest for guest in lab.guests}
    if name not in guests:
        raise LabError(f"The lab has no guest {shown(name)}. {nearest(name, guests)}")
    return guests[name]


def _machine(lab: "Lab", name: str) -> "Machine":
    machines = {machine.name: machine for machine in (lab.server, *lab.hosts)}
    if name not in machines:
        raise LabError(f"{shown(name)} is not one of the machines. {nearest(name, machines)}")
    return machines[name]


def _target(place: str, part: str | None, *, starting: bool = False) -> "Machine | AnyGuest | Part":
    from quantum.lab.guests import AnyGuest

    found = _running()
    if part is None and isinstance(guest := found.place(place), AnyGuest):
        return guest
    machine = _machine(found, place)
    if part is None:
        return machine
    target = machine.part(part)
    needed = machine.parts[: machine.parts.index(target)] if starting else []
    if stopped := next((other for other in needed if not other.running), None):
        raise LabError(f"{part} needs {stopped.name}. `quantum lab start {place}` starts both.")
    return target


def _stop(target: "Machine | AnyGuest | Part", kill: bool) -> None:
    from quantum.lab.places import Part

    if isinstance(target, Part):
        target.stop(signal.SIGKILL if kill else signal.SIGTERM)
    else:
        target.stop()

"""`quantum host`."""

import textwrap
from pathlib import Path
from urllib.parse import urlsplit

import click
from msgspec.structs import fields

from quantum import loader
from quantum.cli.options import connect, find_server, print_table, server_options
from quantum.hints import nearest, shown
from quantum.server.settings import Url
from quantum.vif import RemoteDriver, VifDriver


@click.group()
def host() -> None:
    """Add, list and evict hosts."""


def _installed(group: str) -> "click.Choice[str]":
    return click.Choice(sorted(loader.installed(group)), case_sensitive=False)


def _uplinks(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> str:
    pairs = [text.split(":") for text in given]
    for text, pair in zip(given, pairs, strict=True):
        if len(pair) != 2 or not all(pair) or any(c.isspace() or c in ",#;\"'" for c in text):
            raise click.BadParameter(f"write {shown(text)} like physnet1:eth1")
    if len(dict(pairs)) < len(pairs):
        raise click.BadParameter("give each physical network once")
    return ", ".join(given)


@host.command("config")
@click.argument("name")
@click.option(
    "--uplink",
    "uplinks",
    metavar="PHYSNET:DEVICE",
    multiple=True,
    callback=_uplinks,
    help="The host's device on a physical network. Repeatable.",
)
@click.option("--switch", type=_installed(loader.SWITCHES), help="Default: the agent's own.")
@click.option("--hypervisor", type=_installed(loader.VIF_DRIVERS), help="Default: the agent's own.")
@click.option(
    "--server",
    "servers",
    type=lambda text: ", ".join(Url.parse(url.strip()) for url in text.split(",")),
    metavar="URL",
    multiple=True,
    help="A server, as that host reaches it. Repeatable.",
)
@server_options
def print_config(
    name: str,
    uplinks: str,
    switch: str | None,
    hypervisor: str | None,
    servers: tuple[str, ...],
    config: Path | None,
    state_dir: Path | None,
) -> None:
    """Print a new host's agent config, with a new token and the certificate to trust."""
    from quantum import certificates

    driver = hypervisor and loader.load(loader.VIF_DRIVERS, hypervisor, VifDriver)
    remote = driver and issubclass(driver, RemoteDriver)
    if remote and (uplinks or switch):
        raise click.UsageError(
            f"For {hypervisor}, leave out --uplink and --switch, and fill in its own section."
        )
    url, _, certificate = find_server(config, state_dir)
    url = ", ".join(servers) or url
    trusted = certificates.pem_of(certificate) if certificate and "https:" in url else ""
    token = connect(config, state_dir).create(
        "token", role="agent", hosts=[name], description=f"agent of {name}"[:255]
    )
    lines = ["[agent]", f"server = {url}", f"token = {token['secret']}", f"host = {name}"]
    lines += [f"hypervisor = {hypervisor}"] if hypervisor else []
    lines += [f"switch = {switch}"] if switch else []
    lines += [] if remote else [f"uplinks = {uplinks}" if uplinks else "# uplinks = physnet1:eth1"]
    lines += ["ca_certificate =", textwrap.indent(trusted, "    ").rstrip()] if trusted else []
    if driver and (needed := [key.name for key in fields(driver.Settings) if key.required]):
        lines += ["", f"[{hypervisor}]", "# Fill these in.", *(f"# {key} =" for key in needed)]
    click.echo("\n".join(lines))
    if urlsplit(url.split(",")[0]).hostname in ("localhost", "127.0.0.1", "::1"):
        click.echo(f"Note: only this machine can reach {url}. See --server.", err=True)


@host.command("list")
@server_options
def list_hosts(config: Path | None, state_dir: Path | None) -> None:
    """List the hosts, and what their agents find wrong."""
    rows = []
    for agent in connect(config, state_dir).list("agent", sort_key="host", sort_dir="asc"):
        found = agent["configurations"]
        state = ("alive" if agent["alive"] else "dead") + (
            "" if agent["admin_state_up"] else ",disabled"
        )
        uplinks = ",".join(f"{name}:{device}" for name, device in found["uplinks"].items())
        strays = [f"{stray['device']}: {stray['reason']}" for stray in found["strays"]]
        faults = " ".join([*found["problems"], *strays])
        rows.append([agent["host"], state, found["hypervisor"], found["switch"], uplinks, faults])
    print_table(["HOST", "AGENT", "HYPERVISOR", "SWITCH", "UPLINKS", "PROBLEMS"], rows)


@host.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Even if its agent is alive.")
@server_options
def evict(name: str, force: bool, config: Path | None, state_dir: Path | None) -> None:
    """Forget a host that is off for good, freeing the VLAN ids that wait on it.

    If it is in fact still running, its guests can reach whoever gets those VLANs next.
    """
    client = connect(config, state_dir)
    agents = {agent["host"]: agent for agent in client.list("agent")}
    if name not in agents:
        raise click.ClickException(f"There is no host {shown(name)}. {nearest(name, agents)}")
    if agents[name]["alive"] and not force:
        raise click.ClickException(
            f"The agent of {name} was heard from at {agents[name]['heartbeat_timestamp']}, and "
            "would register again. Switch the host off first, or add --force."
        )
    client.delete("agent", agents[name]["id"])
    click.echo(f"Evicted {name}. Its token works until you revoke it: see `quantum token list`.")

"""`quantum cert`."""

import socket
from pathlib import Path

import click

from quantum.cli.options import server_options
from quantum.config import Config
from quantum.server.settings import read_settings

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@click.group()
def cert() -> None:
    """Make the server's TLS certificate."""


@cert.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--days", type=click.IntRange(1, 36500), default=3650, show_default=True)
@click.option("--replace", is_flag=True, help="Replace the one that is there.")
@server_options
def create(
    names: tuple[str, ...], days: int, replace: bool, config: Path | None, state_dir: Path | None
) -> None:
    """Make a self-signed certificate, which the server uses from its next start.

    Give each host name or address by which others reach the server, the usual one first.
    The default is this machine's name.
    """
    from quantum import certificates

    parsed = Config.read(config)
    settings = read_settings(parsed, state_dir)
    folder = settings.folder
    if settings.tls_certificate:
        problem = "the server would go on using this one. Remove it, and tls_key, first."
        raise parsed.error("server", "tls_certificate", problem)
    if folder.certificate.exists() and not replace:
        raise click.ClickException(
            f"{folder.certificate} exists, and hosts may trust it. Add --replace to make another."
        )
    every = list(dict.fromkeys([*(names or [socket.gethostname()]), *_LOOPBACK]))
    certificate, key = certificates.create(every, days)
    folder.make()
    folder.write(folder.key.name, key)
    folder.write(folder.certificate.name, certificate, mode=0o644)
    click.echo(f"Wrote {folder.certificate}, for {', '.join(every)}. Start the server to use it.")

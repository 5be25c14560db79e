"""`quantum token`."""

import re
import sys
from pathlib import Path

import click

from quantum.cli.options import connect, print_table, server_options
from quantum.config import Config
from quantum.model.tokens import id_of
from quantum.server.settings import read_settings

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@click.group()
def token() -> None:
    """Make, list and revoke tokens."""


def _seconds(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9][0-9]{0,9})([smhd])", text.lower())):
        raise click.BadParameter("write it like 90s, 15m, 12h or 30d")
    return int(match[1]) * _UNITS[match[2]]


@token.command()
@click.option("--project", metavar="NAME", help="The project that it acts for.")
@click.option(
    "--role",
    type=click.Choice(
        ["admin", "member", "reader", "compute", "agent", "monitor"], case_sensitive=False
    ),
    help="With --project: member (the default), reader, or admin, whose reach is every project. "
    "With --host: agent (the default), or compute. With neither: monitor, for the metrics.",
)
@click.option(
    "--host", "hosts", metavar="NAME", multiple=True, help="A host that it acts for. Repeatable."
)
@click.option("--expires-in", metavar="TIME", callback=_seconds, help="Like 12h or 30d.")
@click.option("--description", default="", help="A note, shown in the list.")
@server_options
def create(
    project: str | None,
    role: str | None,
    hosts: tuple[str, ...],
    expires_in: int | None,
    description: str,
    config: Path | None,
    state_dir: Path | None,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    role = role or ("agent" if hosts else "member")
    if role == "monitor":
        if project or hosts:
            raise click.UsageError("The monitor role takes no --project and no --host.")
    elif bool(project) == bool(hosts) or bool(hosts) != (role in ("agent", "compute")):
        raise click.UsageError(
            "Give --project for a user, or --host for an agent or a compute node."
        )
    fields: dict[str, object] = {"role": role, "description": description}
    if hosts:
        fields["hosts"] = sorted(set(hosts))
    if project:
        fields["project_id"] = project
    if expires_in:
        fields["expires_in"] = expires_in
    click.echo(connect(config, state_dir).create("token", fields)["secret"])


@token.command("list")
@server_options
def list_tokens(config: Path | None, state_dir: Path | None) -> None:
    """List the tokens, without their secrets."""
    tokens = connect(config, state_dir).list("token", sort_key="created_at", sort_dir="asc")
    print_table(
        ["ID", "ROLE", "FOR", "EXPIRES", "DESCRIPTION"],
        (
            [
                each["id"],
                each["role"],
                ",".join(filter(None, [each["project_id"], *each["hosts"]])),
                each["expires_at"] or "never",
                each["description"],
            ]
            for each in tokens
        ),
    )


@token.command()
@click.argument("which", metavar="ID|TOKEN|-")
@server_options
def revoke(which: str, config: Path | None, state_dir: Path | None) -> None:
    """Revoke a token, named by its id or by itself. With -, read that from standard input."""
    which = (sys.stdin.readline() if which == "-" else which).strip()
    if not which:
        raise click.UsageError("Name a token. `quantum token list` shows their ids.")
    connect(config, state_dir).delete("token", id_of(which))


@token.command("reset-admin")
@server_options
def reset_admin(config: Path | None, state_dir: Path | None) -> None:
    """Replace a lost admin token, and print the new one. Run it where the state folder is."""
    from quantum.server.maintenance import reset_admin_token

    parsed = Config.read(config)
    click.echo(reset_admin_token(parsed, read_settings(parsed, state_dir)))

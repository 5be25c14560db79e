"""Finds each subcommand when it is asked for, so that none pays for another's imports."""

from typing import Any

import click

from quantum import loader
from quantum.errors import QuantumError
from quantum.hints import nearest


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(loader.installed(loader.COMMANDS))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        commands = loader.installed(loader.COMMANDS)
        if cmd_name not in commands:
            ctx.fail(f"There is no command '{cmd_name}'. {nearest(cmd_name, commands)}")
        command: click.Command = commands[cmd_name].load()
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except QuantumError as error:
            raise click.ClickException(str(error)) from error


@click.group("quantum", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="quantum-net")
def main() -> None:
    """Quantum, a pluggable virtual-network service."""

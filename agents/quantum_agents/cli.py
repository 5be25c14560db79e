"""`quantum agent`."""

import signal
import sys
from pathlib import Path

import click


@click.command()
@click.option(
    "--config",
    "path",
    type=click.Path(path_type=Path),
    default="/etc/quantum/agent.conf",
    show_default=True,
    metavar="FILE",
    help="The agent's settings, as `quantum host config` prints them.",
)
def agent(path: Path) -> None:
    """Wire this host's guests into their networks."""
    # Stopping leaves the host as it is, so there is nothing to wait for.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: sys.exit(0))

    from quantum_agents.assembly import assemble

    assemble(path, click.echo).run()

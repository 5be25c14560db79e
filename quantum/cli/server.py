"""`quantum server`."""

import gc
import signal
import sys
from pathlib import Path

import click

from quantum.cli.logs import start_logging
from quantum.cli.options import server_options
from quantum.config import Config
from quantum.server.settings import read_settings

YOUNG_OBJECTS = 10_000  # At Python's 700, collections take a tenth of a long listing's time.


@click.command()
@server_options
@click.option("--listen", metavar="HOST:PORT", help="Default 127.0.0.1:9696. Port 0 means any.")
def server(config: Path | None, state_dir: Path | None, listen: str | None) -> None:
    """Serve the API."""
    parsed = Config.read(config)
    settings = read_settings(parsed, state_dir, listen)

    from quantum.server.assembly import Assembly
    from quantum.server.serving import Serving

    start_logging(settings.log_level, parsed.secrets)
    # uvicorn shuts down on these, and then raises them again.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))

    def ready(url: str) -> None:
        gc.freeze()  # What is loaded now stays, so no collection need look at it again.
        gc.set_threshold(YOUNG_OBJECTS)
        click.echo(f"Quantum is listening at {url}")

    Serving(Assembly(parsed, settings)).run(ready)

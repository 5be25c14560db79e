"""The log format of the server and the agent."""

import logging
from typing import Literal

Level = Literal["debug", "info", "warning", "error"]


def start_logging(level: Level) -> None:
    """Log to standard error. Libraries say only what has gone wrong."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    for package in ("quantum", "quantum_agents", "quantum_plugins", "quantum_vif_drivers"):
        logging.getLogger(package).setLevel(level.upper())

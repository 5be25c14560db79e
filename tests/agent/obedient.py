"""Runs a host's switch on the plans that it reads, one a line, and answers each once it holds."""

import logging
import os
import sys
from pathlib import Path

import msgspec

from quantum import loader
from quantum.config import Config
from quantum_agents.settings import AgentSettings
from quantum_agents.switch import Plan, Switch


def refuse(record):
    """A table that is rewritten whole would hide a change to it that does not work."""
    raise AssertionError(record.getMessage())


logging.getLogger("quantum_agents.switches.nftables").addFilter(refuse)
config = Config.read(Path(sys.argv[1]))
settings = config.section("agent", AgentSettings)
kind = loader.load(loader.SWITCHES, settings.switch, Switch)
switch = kind(config.section(settings.switch, kind.Settings), settings.uplinks)
switch.start()
silence, _ = os.pipe()
for line in sys.stdin:
    plan = msgspec.json.decode(line, type=Plan)
    wanted = {name for name, wiring in plan.devices.items() if wiring}
    switch.observe()
    switch.audit()
    for _ in range(200):
        switch.observe()
        outcome = switch.apply(plan)
        if outcome.wired == wanted and not outcome.fabric.faults:
            break
        switch.wait(silence, 0.1)
    print(outcome.wired == wanted or outcome, flush=True)

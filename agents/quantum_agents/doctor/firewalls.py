"""Other programs' firewalls, on the way of guests' frames or of tunnels."""

import shlex
from collections.abc import Iterator

from quantum_agents.findings import Finding
from quantum_agents.switch import Switch
from quantum_agents.switches import firewalls
from quantum_agents.switches.tunnels import PORT


def examine(switch: Switch) -> list[Finding]:
    return [*_obstacles(switch)] or [Finding("firewalls", "passed", "None is in the way.")]


def _obstacles(switch: Switch) -> Iterator[Finding]:
    for bridge, hooked in switch.linux_bridges().items():
        for chain in firewalls.bridging(bridge, hooked=hooked):
            sees = f"The {chain.name} sees guests' frames on {bridge}"
            mend = f"Run `{shlex.join(chain.command)}`, and keep that in the firewall's config."
            if chain.drops:
                yield Finding("firewalls", "failed", f"{sees}, and drops by default. {mend}")
            elif chain.name in firewalls.refusing("forward"):
                yield Finding("firewalls", "warning", f"{sees}, and may refuse them. {mend}")
    for chain in firewalls.entering(PORT, switch.tunnel_address) if switch.tunnel_address else ():
        yield Finding(
            "firewalls",
            "warning",
            f"The {chain.name} may refuse other hosts' tunnels: no rule accepts UDP port {PORT} by "
            f"its number. Run `{shlex.join(chain.command)}`, or the like for just those hosts.",
        )

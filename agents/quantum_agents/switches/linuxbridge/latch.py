"""Stops guests' frames while the gate is missing, as it is after `nft flush ruleset`.

Its table belongs to one netlink socket, so no other program can change or flush it. The kernel
removes it when the agent ends, which stops nothing.
"""

import logging
from functools import cache

from quantum_agents.switches import libnftables
from quantum_agents.switches.linuxbridge.marks import CLEARED
from quantum_agents.switches.shield import PORT_GROUP

log = logging.getLogger(__name__)

_TABLE = f"""table bridge quantum_latch {{
    flags owner
    chain latch {{
        type filter hook forward priority 20
        meta mark {CLEARED} accept
        iifgroup {PORT_GROUP} drop
        oifgroup {PORT_GROUP} drop
    }}
}}
"""


@cache
def hold() -> None:
    """Call it once the gate is up. `nft` would close its socket, so this uses its library."""
    if reason := libnftables.run(_TABLE, keep_socket=True):
        log.warning(
            "If the nftables ruleset is flushed, guests are unfiltered until it is restored. "
            "Stopping them meanwhile needs Linux 5.13 and libnftables (%s).",
            reason,
        )

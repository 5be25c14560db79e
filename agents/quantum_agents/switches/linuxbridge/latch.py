"""Stops guests' frames while the gate is missing, as it is after `nft flush ruleset`.

Its table belongs to one netlink socket, so no other program can change or flush it. The kernel
removes it when the agent ends, which stops nothing.
"""

import ctypes
import logging
from functools import cache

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
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError as error:
        reason = str(error)
    else:
        library.nft_ctx_new.restype = ctypes.c_void_p
        library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        context = ctypes.c_void_p(library.nft_ctx_new(0))
        library.nft_ctx_buffer_error(context)
        if not library.nft_run_cmd_from_buffer(context, _TABLE.encode()):
            return
        reason = library.nft_ctx_get_error_buffer(context).decode().partition("\n")[0]
    log.warning(
        "If the nftables ruleset is flushed, guests are unfiltered until it is restored. "
        "Stopping them meanwhile needs Linux 5.13 and libnftables (%s).",
        reason,
    )

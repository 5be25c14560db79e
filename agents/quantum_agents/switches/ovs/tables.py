"""The bridge's tables, and what its registers hold."""

from hashlib import blake2b

CLASSIFY = 0  # Which network is the frame on?
FROM_GUEST = 10
DIVERT = 15
FROM_TRUNK = 20
LEARN = 30
LEARNED = 31  # Written by the switch itself: which port has this MAC?
PINNED = 32
UNICAST = 40
FLOOD = 50
FLOOD_PART = 51
DELIVER = 60
DELIVER_HEARTBEAT = 61  # Only trunks and legs are in it.

# A filtered guest's frames pass these before FROM_GUEST, and frames for it after DELIVER.
SOURCES = 70  # May the guest send from this address?
LEAVING = 71  # What it may always send, and never.
NAMED_MAC = 72
TARGETS = 73
ARRIVING = 75  # What it always hears.
TRACKED = 80  # Is the connection one that this port's filter let in or out?
STATE = 81
FRAGMENTS = 82
REASSEMBLED = 83
DESCRIBE = 84  # Puts the connection's first packet in SERVICE and REMOTE.
ASSOCIATIONS = 85  # Written by the switch itself: the replies that SCTP packets may have.
PORT_GROUPS = 90
GROUP_REMOTES = 91
RULES = 92
MEMBERS = 93
VERDICT = 100
RESUMING = 101  # Its flows lapse by themselves.
CONFIRMED = 102
PASSED = 103

TRANSIENT = (LEARNED, ASSOCIATIONS, RESUMING)

# `metadata` and reg1 to reg3 are the pipeline's.
FLAGS = "reg0"
PORT = "reg4"
"""The number of the port whose filter is at work. It is also its conntrack zone."""
SERVICE = "reg5"
"""From the top: 1 for ingress, 1 for IPv6, the protocol, and the port or ICMP's type and code."""
MARK = "reg6"
"""What a connection is marked with: 31 bits for its port, then 1 for ingress."""
HEADER = "reg7"
"""A fragment's ports or ICMP type, which matches cannot see."""
REMOTE = "xxreg2"
GROUP = "xreg6"
REMOTE_GROUP = "xreg7"

INGRESS_BIT, IPV6_BIT, PROTOCOL_BIT = 25, 24, 16

# The bits of FLAGS.
INWARD = 1  # The packet is for the guest.
FRAGMENT = 2  # It came in pieces.
OWN = 4  # Its connection has this port's mark.
OPEN = 8  # And was opened from the side that the packet implies.
NEW = 16
REVERSED = 32  # It is judged as a reply, with no connection to show for it.
ALLOWED = 64

Flows = dict[str, str]
"""Actions, by table, priority and match."""


def go(table: int) -> str:
    return f"resubmit(,{table})"


def flagged(on: int = 0, off: int = 0) -> str:
    return f"{FLAGS}={on:#x}/{on | off:#x}"


def flag(bit: int, value: int = 1) -> str:
    return f"load:{value}->{FLAGS}[{bit.bit_length() - 1}]"


def digest(text: str, size: int) -> int:
    """A number for an id, which is the same after every restart."""
    return int.from_bytes(blake2b(text.encode(), digest_size=size).digest())

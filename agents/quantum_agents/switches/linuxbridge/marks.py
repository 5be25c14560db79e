"""The packet marks by which the agent's tables speak to each other. None outlives the bridge."""

from collections.abc import Container
from itertools import count
from zlib import crc32

_PORT, _PROFILE, _NUMBER = 0x7100_0000, 0x7000_0000, 0x00FF_FFFF

UNJUDGED = f"meta mark & 0xfe000000 == {_PROFILE:#x}"
"""Matches a port's mark or a profile's. Only a verdict to pass takes those off."""
OPENER = 0x0300_0000
"""With a port's mark, it gives by exclusive or the mark of the connections that the port opened."""
RESUMED = 0x0071_7401
"""Of a connection that conntrack first met at a reply, and so has the wrong way round."""
CLEARED = 0x7300_0000
"""Of a frame that the gate has seen all the way through."""


def of_port(index: int) -> int:
    """A device's index outlasts the agent, as its connections do."""
    return _PORT | index & _NUMBER


def number_for(name: str, taken: Container[int]) -> int:
    """The same after a restart, unless two collide, so that the tables need not be replaced."""
    numbers = (1 + each % _NUMBER for each in count(crc32(name.encode())))
    return next(number for number in numbers if number not in taken)


def of_profile(number: int) -> int:
    return _PROFILE | number & _NUMBER

"""What may be said to a DHCP server and a name server."""

import re
from typing import Self

from quantum.hints import shown

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_LONGEST_DOMAIN = 253 - 64  # A port's name must still fit in front.


class Domain(str):
    """In lower case, with no final dot."""

    @classmethod
    def parse(cls, text: str) -> Self:
        domain = text.lower().removesuffix(".")
        if not (text.isascii() and len(domain) <= _LONGEST_DOMAIN and _DOMAIN.fullmatch(domain)):
            raise ValueError(
                f"{shown(text)} is not a domain. Write it like example.internal, in at most "
                f"{_LONGEST_DOMAIN} letters, digits, hyphens and dots"
            )
        return cls(domain)

"""The form of a token: `qt_`, its id, `_`, and 192 random bits.

The id is no secret. With it inside, a leaked token can be revoked without sending it anywhere.
"""

import re
import secrets
import uuid

PREFIX = "qt_"
_TOKEN = re.compile(PREFIX + r"([0-9a-f]{32})_[0-9a-f]{48}")
_ANY_PART = re.compile(f"({PREFIX}[0-9a-f]{{32}}_)[0-9a-f]+", re.IGNORECASE)


def new_secret(token_id: str) -> str:
    return f"{PREFIX}{uuid.UUID(token_id).hex}_{secrets.token_hex(24)}"


def masked(text: str) -> str:
    """The text, with each token in it cut down to its id."""
    return _ANY_PART.sub(r"\1***", text)


def id_of(text: str) -> str:
    """The id in a token. Other text is taken to be an id already."""
    return str(uuid.UUID(match[1])) if (match := _TOKEN.fullmatch(text)) else text

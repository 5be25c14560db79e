"""Writing files that must survive a crash, and reading those that may not have."""

import os
import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def decoded(raw: bytes, kind: type[T]) -> T:
    """JSON that may be damaged in any way, for which it raises `ValueError` alone."""
    try:
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def discard_drafts(path: Path) -> None:
    """Remove what a writer that was killed has left beside a file. No other may be at work."""
    for draft in path.parent.glob(f".{path.name}.*"):
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str, mode: int = 0o600) -> None:
    """Replace a file so that a reader, even after a power cut, finds the old one or the new."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)

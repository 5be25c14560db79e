"""What `quantum doctor` says of each thing that it looks at."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Verdict = Literal["passed", "warning", "failed", "not checked"]


class Finding(NamedTuple):
    check: str
    verdict: Verdict
    text: str
    """Of a fault: the cause, and then the mend."""


def judged(check: str, faults: Iterable[str], otherwise: str) -> list[Finding]:
    """A failure for each different fault or, with none, a pass."""
    failed = [Finding(check, "failed", fault) for fault in dict.fromkeys(faults) if fault]
    return failed or [Finding(check, "passed", otherwise)]

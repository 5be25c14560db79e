"""The answer to "why can I not reach it?". docs/why.md describes each field."""

from typing import Literal

from msgspec import Struct

DEFAULT_SECONDS = 3.0  # With a command's own start, that is an answer within 5 s.

Stage = Literal["source", "target", "there", "back"]
Result = Literal["passed", "failed", "not_checked"]


class Step(Struct, frozen=True, kw_only=True):
    stage: Stage
    title: str
    check: str
    result: Result
    text: str
    advice: str | None = None
    fix: str | None = None


class Diagnosis(Struct, frozen=True, kw_only=True):
    question: str
    reachable: bool
    cause: str | None
    fix: str | None
    steps: tuple[Step, ...]

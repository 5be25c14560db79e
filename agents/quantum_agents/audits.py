"""When the agent next looks for silent damage. It wires nothing while it does."""

AUDIT_SECONDS = 5  # Each runs a program or two, which at this pace costs about 0.2% of a core.
_FRESH_SECONDS = 1
_REST_RATIO = 5  # Any member can ask questions without end, and a full host's audit is slow.


class Audits:
    """Times are on one clock, and each pause counts from the end of the last audit."""

    def __init__(self, now: float) -> None:
        self.due = now + AUDIT_SECONDS
        self._soonest = now

    def ran(self, began: float, ended: float) -> None:
        self.due = ended + AUDIT_SECONDS
        self._soonest = ended + max(_FRESH_SECONDS, (ended - began) * _REST_RATIO)

    def hasten(self) -> None:
        """For a question, whose answer should not blame what an audit would repair."""
        self.due = min(self.due, self._soonest)

"""Talks OpenFlow to one bridge."""

import time
from collections import Counter
from pathlib import Path

from quantum_agents import repairs
from quantum_agents.switches import programs
from quantum_agents.switches.ovs.layout import Layout
from quantum_agents.switches.ovs.monitor import Monitor
from quantum_agents.switches.ovs.tables import TRANSIENT, Flows

_OPTIONS = ("--protocols=OpenFlow14", "--no-names")
_NO_DAMAGE = tuple(f"-table={table} " for table in TRANSIENT)
_AUDIT_SHARE = 0.1  # Of the agent's time, at most. An audit may compare every flow.


class OpenFlow:
    """Flows go through `ovs-ofctl`. A connection of our own tells when they change or are lost."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._monitor = Monitor(path)
        self._next_audit = 0.0
        self._sender: programs.Started | None = None
        self.in_step = False
        """Whether the bridge is known to have the flows that it was last sent."""
        self.disturbed = False
        """Set when a program may have changed flows. What the switch learns does not count."""

    def fileno(self) -> int:
        return self._monitor.fileno()

    def connected(self) -> bool:
        """Whether ovs-vswitchd serves the bridge. It hangs up when either of them goes."""
        served = self._monitor.catch_up()
        self.in_step &= served
        return served

    def get_ready(self) -> programs.Started:
        """Start the `ovs-ofctl` for the next change, as starting takes it longer than the work."""
        if not (self._sender and self._sender.waits()):
            self._sender = self._start("--bundle", "add-flows")
        return self._sender

    def send(self, layout: Layout) -> None:
        """Change the flows in one step, so that no packet meets half of a change."""
        changes = layout.take_changes()
        in_step, self.in_step = self.in_step, False
        self.disturbed |= bool(changes) or not in_step
        if not in_step:
            self._monitor.start_counting()
            if self._difference(layout):
                self._monitor.doubt()
                self._ofctl("--bundle", "replace-flows", text=_text(layout.flows))
        elif changes:
            lines = (
                f"add {match},actions={actions}\n" if actions else f"delete_strict {match}\n"
                for match, actions in changes.items()
            )
            self._add("".join(lines))
            self._monitor.expect(len(changes))
        self.in_step = True

    def add_transient(self, flows: Flows) -> None:
        if flows:
            self.disturbed = True
            self._add(_text(flows))

    def inject(self, port: int, frame: bytes, actions: str) -> None:
        """Put a frame through some actions, as if a port had sent it."""
        packet = f"in_port={port} packet={frame.hex()} actions={actions}"
        programs.run("ovs-ofctl", *_OPTIONS, "packet-out", f"unix:{self._path}", packet)

    def programmed(self) -> bool:
        """Whether the bridge has any flow but a new one's."""
        flows = programs.run(
            "ovs-ofctl", *_OPTIONS, "--no-stats", "dump-flows", f"unix:{self._path}"
        )
        return flows.split() not in ([], ["priority=0", "actions=NORMAL"])

    def audit(self, layout: Layout) -> None:
        if (began := time.monotonic()) < self._next_audit:
            return
        if not self.connected() or self._monitor.as_expected:
            return
        self.disturbed = True
        self._monitor.start_counting()
        in_step, self.in_step = self.in_step, False
        if in_step and (flow := self._difference(layout)):
            repairs.log.warning(
                "Something changed the flows of %s. Restoring them: %s", self._path.stem, flow
            )
        else:
            self.in_step = in_step
        self._next_audit = began + (time.monotonic() - began) / _AUDIT_SHARE

    def _difference(self, layout: Layout) -> str:
        """The first flow that is missing (+) or should not be there (-)."""
        lines = self._ofctl("diff-flows", text=_text(layout.flows), fine=(0, 2)).splitlines()
        # It lists a flow that matches `ip_frag=yes` both ways, though nothing differs.
        listed = Counter(line[1:] for line in lines)
        real = (line for line in lines if listed[line[1:]] == 1)
        return next((line for line in real if not line.startswith(_NO_DAMAGE)), "")

    def _ofctl(self, *command: str, text: str, fine: tuple[int, ...] = (0,)) -> str:
        return self._start(*command).finish(text, fine)

    def _add(self, text: str) -> None:
        sender, self._sender = self.get_ready(), None
        sender.finish(text)

    def _start(self, *command: str) -> programs.Started:
        target = f"unix:{self._path}"
        return programs.Started("ovs-ofctl", *_OPTIONS, *command, target, "/dev/stdin")


def _text(flows: Flows) -> str:
    return "".join(f"{match},actions={actions}\n" for match, actions in flows.items())

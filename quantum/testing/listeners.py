"""What every listener must do."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytest

from quantum import loader
from quantum.config import Config
from quantum.model import Change, Event, Network, Port, PortArrived, PortLeft, Segment, TargetReady
from quantum.plugin import Listener, Placement, Resync, Snapshot
from quantum.testing.sandbox import Sandbox

_ID = "00000000-0000-4000-8000-00000000000"


class _NoHolds:
    def hold(self, port_id: str, reason: str) -> None: ...

    def release(self, port_id: str) -> None: ...


class ListenerContract:
    """Subclass it as `TestSomething`, and set `name`. The listener must be installed.

    Override the `settings` fixture to start whatever the listener talks to. The tests use the
    hosts `host1` and `host2`, and VLANs on `physnet1`.
    """

    name: ClassVar[str]

    @pytest.fixture
    def settings(self) -> str:
        """The lines of the listener's config section."""
        return ""

    def check_world(self, sandbox: Sandbox) -> None:
        """Override to assert that what the listener keeps matches what the API shows."""

    @pytest.fixture
    def sandbox(self, tmp_path: Path, settings: str) -> Iterator[Sandbox]:
        config = f"[server]\nlisteners = {self.name}\n[{self.name}]\n{settings}\n"
        with Sandbox(tmp_path / "server", config) as sandbox:
            yield sandbox

    def catch_up(self, sandbox: Sandbox) -> None:
        """Wait until the listener has handled everything, and then check its world."""
        done = {"id": self.name, "behind": 0, "resyncing": False, "error": ""}
        sandbox.wait_for(lambda: sandbox.api.get("listener", self.name) == done, "the listener")
        self.check_world(sandbox)

    def test_it_follows_a_ports_whole_life(self, sandbox: Sandbox) -> None:
        hosts = [sandbox.host("host1"), sandbox.host("host2")]
        self.catch_up(sandbox)
        network = sandbox.api.create("network")
        sandbox.api.create("subnet", network_id=network["id"], ip_version=4, cidr="10.0.0.0/24")
        port = sandbox.api.create("port", network_id=network["id"])
        for host in hosts:
            sandbox.api.update("port", port["id"], {"binding:host_id": host.name})
            host.sync()
            self.catch_up(sandbox)
            assert sandbox.api.get("port", port["id"])["status"] == "ACTIVE"
        sandbox.api.delete("port", port["id"])
        sandbox.api.delete("network", network["id"])
        self.catch_up(sandbox)

    def test_it_learns_what_happened_while_it_was_disabled(self, sandbox: Sandbox) -> None:
        host = sandbox.host("host1")
        gone = _bound_port(sandbox, "host1")
        self.catch_up(sandbox)
        enabled, sandbox.config = sandbox.config, ""
        sandbox.restart()
        sandbox.api.delete("port", gone["id"])
        port = _bound_port(sandbox, "host1")
        host.sync()
        sandbox.config = enabled
        sandbox.restart()
        self.catch_up(sandbox)
        assert sandbox.api.get("port", port["id"])["status"] == "ACTIVE"

    def test_it_copes_with_hearing_things_twice(self, tmp_path: Path, settings: str) -> None:
        """After a crash it may hear any recent events again, in a new object, with no resync."""
        kind: type[Listener] = loader.load(loader.LISTENERS, self.name, Listener)
        values = Config(f"[{self.name}]\n{settings}").section(self.name, kind.Settings)
        events, everything = _history()
        nothing = Snapshot(networks=(), subnets=(), ports=(), placements=())
        with Sandbox(tmp_path / "empty") as empty:
            for start in range(len(events)):
                listener = kind(values)
                for snapshot in (everything, everything, nothing):
                    listener.resync(snapshot, _NoHolds())
                self.check_world(empty)
                for event in events:
                    listener.handle(event, _NoHolds())
                listener = kind(values)
                try:
                    for event in events[start:]:
                        listener.handle(event, _NoHolds())
                        listener.handle(event, _NoHolds())
                except Resync:
                    listener.resync(nothing, _NoHolds())
                self.check_world(empty)


def _bound_port(sandbox: Sandbox, host: str) -> dict[str, Any]:
    network = sandbox.api.create("network")
    return sandbox.api.create("port", {"binding:host_id": host}, network_id=network["id"])


def _history() -> tuple[Sequence[Event], Snapshot]:
    """A port's life, and a snapshot from the middle of it."""
    segment = Segment(
        id=f"{_ID}1", network_type="vlan", physical_network="physnet1", segmentation_id=100
    )
    network = Network(id=f"{_ID}2", project_id="admin", plugin="any", segments=(segment,))
    port = Port(
        id=f"{_ID}3",
        project_id="admin",
        network_id=network.id,
        mac_address="fa:16:3e:00:00:01",
        host="host1",
    )
    events: list[Event] = [
        Change(action="created", network=network),
        Change(action="created", port=port),
        PortArrived(port=port, host=port.host, segment=segment, first=True),
        TargetReady(port=port, host="host2"),
        PortLeft(port=port, host=port.host, segment=segment, last=True),
        Change(action="deleted", port=port),
        Change(action="deleted", network=network),
    ]
    placed = Placement(port=port, host=port.host, segment=segment)
    return events, Snapshot(networks=[network], subnets=(), ports=[port], placements=[placed])

"""Plugins and listeners that the tests install, some of them broken on purpose."""

import json
import os
from pathlib import Path
from typing import ClassVar

from quantum import model
from quantum.model import Change, Segment
from quantum.plugin import Extension, Listener, Plugin, Resync, Route


class Tunnels(Plugin):
    """Segments with no physical network."""

    network_types = frozenset({"tunnel"})
    released: ClassVar = []

    def allocate(self, tx, network, wanted):
        if network.name == "crash":
            raise ZeroDivisionError("a secret of the plugin's")
        number = wanted.segmentation_id or tx.lowest_free_id("tunnel", None, 5000, 5999)
        return [Segment(network_type="tunnel", segmentation_id=number)]

    def release(self, tx, segment):
        self.released.append(segment.id)

    def default_mtu(self):
        return 1450

    def extensions(self):
        route = Route("POST", "/kits", self._make_kit, role="member")
        return [Extension("kits", "Kits", "A network with a subnet.", routes=[route])]

    def _make_kit(self, tx, call):
        network = tx.create("network", call.project_id, {"name": "kit"})
        fields = {"network_id": network["id"], "ip_version": 4, "cidr": call.body["cidr"]}
        tx.create("subnet", call.project_id, fields)
        return {"networks": [each.id for each in tx.networks(call.project_id)]}


class TwoSegments(Plugin):
    """Binds by the port's name, and on a host with no uplink always to the last segment."""

    def allocate(self, tx, network, wanted):
        return [Segment(network_type="tunnel", segmentation_id=n) for n in (1, 2)]

    def bind(self, tx, port, network, host):
        segment = network.segments[int(port.name) if host.uplinks else -1]
        return model.Binding(segment=segment, driver="any", vif_type="tap", bridge=segment.bridge)


class LacksAllocate(Plugin):
    pass


class WrongArguments(Tunnels):
    def bind(self, port):
        pass


class NotAPlugin:
    pass


class WrongSettings(Tunnels):
    Settings = dict


class Diary(Listener):
    """Writes what it hears to `folder`/heard. Files there named `fail` and `again` steer it."""

    class Settings(model.Settings, frozen=True):
        folder: Path

    gates_ports = True
    check_seconds = 0.1

    def resync(self, snapshot, holds):
        self._write("resync", sorted(n.name for n in snapshot.networks), len(snapshot.placements))

    def handle(self, event, holds):
        if isinstance(event, Change):
            if not (record := event.network or event.subnet or event.port):
                return
            self._write(type(record).__name__, event.action, record.name)
            if record.name in ("hold", "release"):
                holds.hold(record.id, "on hold") if record.name == "hold" else holds.release(
                    record.id
                )
        elif isinstance(event, model.PortArrived | model.PortLeft):
            edge = event.first if isinstance(event, model.PortArrived) else event.last
            vlan = event.segment.segmentation_id
            self._write(type(event).__name__, event.port.name, event.host, vlan, edge)

    def check(self, holds):
        if (again := self.settings.folder / "again").exists():
            again.unlink()
            raise Resync

    def _write(self, *words):
        if (stall := self.settings.folder / "stall").exists():
            stall.rename(stall.with_name("stalled"))
            stall.with_name("stalled").read_text()  # A pipe: it waits for the test.
        if (self.settings.folder / "fail").exists():
            raise OSError("out of ink")
        with (self.settings.folder / "heard").open("a") as file:
            file.write(json.dumps([os.getpid(), *words]) + "\n")


class LacksResync(Listener):
    def handle(self, event, holds):
        pass


class Blabber(Listener):
    """Fails with its passwords in the error, as a careless library does."""

    class Settings(model.Settings, frozen=True):
        password: model.Secret

    def resync(self, snapshot, holds):
        url = "https://quantum:{}@switch.example".format("sesame"[::-1])
        raise OSError(f"Cannot sign in with {self.settings.password} at {url}")

    def handle(self, event, holds):
        pass

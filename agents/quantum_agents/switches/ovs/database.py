"""One bridge's part of Open vSwitch's database: a copy that events keep current, and changes."""

import time
from collections import Counter
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any
from uuid import UUID

from msgspec import Struct
from ovs.db import idl
from ovs.db.data import Atom
from ovs.db.types import UuidType
from ovs.poller import Poller

from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches.programs import PATIENCE_SECONDS

_ROLE = "quantum-added"
_OWNER = "quantum-owner"
_IFINDEX = "quantum-ifindex"


def _columns(**types: Any) -> dict[str, Any]:
    return {"columns": {name: {"type": kind} for name, kind in types.items()}}


def _set(of: Any, most: int | str = "unlimited") -> dict[str, Any]:
    return {"key": of, "min": 0, "max": most}


def _rows(table: str) -> dict[str, Any]:
    return _set({"type": "uuid", "refTable": table})


_MAP = {**_set("string"), "value": "string"}
# Only what is used, so that statistics wake nobody and no schema file has to be found.
_SCHEMA = {
    "name": "Open_vSwitch",
    "tables": {
        "Open_vSwitch": _columns(bridges=_rows("Bridge")),
        "Bridge": _columns(
            name="string",
            ports=_rows("Port"),
            controller=_set("uuid"),
            fail_mode=_set("string", 1),
            datapath_type="string",
            other_config=_MAP,
            external_ids=_MAP,
        ),
        "Port": _columns(name="string", interfaces=_rows("Interface")),
        "Interface": _columns(
            name="string",
            type="string",
            ofport=_set("integer", 1),
            ofport_request=_set("integer", 1),
            error=_set("string", 1),
            external_ids=_MAP,
        ),
    },
}


class Refused(Exception):
    """The database turned a change down."""


class Interface(Struct, frozen=True, kw_only=True):
    name: str
    here: bool
    """Whether it is a port of our bridge, rather than of another bridge or of a bond."""
    type: str = ""
    iface_id: str = ""
    number: int = 0
    requested: int = 0
    ifindex: int = 0
    """The device for which the agent requested that number."""
    role: str = ""
    """`guest` or `uplink` if the agent added it, and empty if someone else did."""
    error: str = ""


class Attachment(Struct, frozen=True):
    number: int
    ifindex: int
    role: str


class Bridge(Struct, frozen=True, kw_only=True):
    own: bool
    secure: bool
    datapath_type: str
    controlled: bool


class _Replica(idl.Idl):  # type: ignore[misc]
    def __init__(self, path: Path) -> None:
        schema = idl.SchemaHelper(schema_json=_SCHEMA)
        schema.register_all()
        super().__init__(f"unix:{path}", schema)
        self.touched: list[tuple[str, Any]] = []

    def notify(self, event: str, row: Any, updates: Any = None) -> None:
        self.touched.append((row._table.name, row))

    def is_live(self) -> bool:
        """The session calls itself connected until the run after the one that met the end."""
        return bool(self._session.is_connected() and not self._session.rpc.get_status())


class Database:
    def __init__(self, path: Path, bridge: str) -> None:
        self.bridge: Bridge | None = None
        self.interfaces: dict[str, Interface] = {}
        self.holders: dict[int, str] = {}
        """The interface of our bridge that has each port number."""
        self._requests: Counter[int] = Counter()
        self._path = path
        self._name = bridge
        self._replica: _Replica | None = None
        self._changed: set[str] = set()
        self._bridge_row: Any = None
        self._port_names: dict[UUID, str] = {}
        self._port_rows: dict[str, Any] = {}
        self._interface_rows: dict[str, Any] = {}

    def take_changes(self) -> set[str]:
        """The names of the interfaces that have changed since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def uses(self, number: int) -> bool:
        return number in self.holders or self._requests[number] > 0

    def wait(self, poller: Any) -> None:
        if self._replica:
            self._replica.wait(poller)

    def catch_up(self) -> None:
        names: set[str] = set()
        if self._replica is None:
            # The library's own reconnection waits for seconds, and tells of no deleted row.
            self._replica = replica = _Replica(self._path)
            replica.run()  # The first run only begins to connect.
            self._until(replica, replica.has_ever_connected)
            names.update(self.interfaces)
            self.bridge, self._bridge_row = None, None
            self._port_names, self._port_rows, self._interface_rows = {}, {}, {}
        replica = self._replica
        self._until(replica, lambda: True)
        touched, replica.touched = replica.touched, []
        for table, row in touched:
            if table == "Interface":
                names.add(name := row.name)
                if row.uuid in replica.tables[table].rows:
                    self._interface_rows[name] = row
                elif (known := self._interface_rows.get(name)) and known.uuid == row.uuid:
                    del self._interface_rows[name]
        if any(table == "Bridge" for table, _ in touched):
            names |= self._read_bridge(replica, [row for table, row in touched if table == "Port"])
        for name in names:
            self._read_interface(name)

    def set_up_bridge(self, datapath_type: str, mac_address: str) -> None:
        def edit(transaction: Any, tables: Any) -> None:
            bridge = self._bridge_row
            if bridge is None:
                if not (roots := list(tables["Open_vSwitch"].rows.values())):
                    raise Refused("it is not initialised. Run `ovs-vsctl --no-wait init`")
                port, interface = _insert_port(transaction, tables, self._name)
                interface.type = "internal"
                bridge = transaction.insert(tables["Bridge"])
                bridge.name, bridge.ports = self._name, [port]
                bridge.other_config = {"hwaddr": mac_address, "disable-in-band": "true"}
                roots[0].addvalue("bridges", bridge)
            bridge.setkey("external_ids", _OWNER, "agent")
            bridge.fail_mode, bridge.datapath_type = ["secure"], datapath_type

        self._transact(edit)

    def attach(self, changes: Mapping[str, Attachment | None]) -> dict[str, str]:
        """Add or renumber ports, or for None remove them. Returns why any could not be."""

        def edit(transaction: Any, tables: Any) -> None:
            if self._bridge_row is None:
                raise Refused("the bridge has gone")
            for name, attachment in changes.items():
                if attachment is None:
                    if name in self._port_rows:
                        self._bridge_row.delvalue("ports", self._port_rows[name])
                elif name in self._port_rows and name in self._interface_rows:
                    self._interface_rows[name].ofport_request = [attachment.number]
                    self._interface_rows[name].setkey(
                        "external_ids", _IFINDEX, str(attachment.ifindex)
                    )
                else:
                    port, interface = _insert_port(transaction, tables, name)
                    interface.ofport_request = [attachment.number]
                    interface.external_ids = {
                        _ROLE: attachment.role,
                        _IFINDEX: str(attachment.ifindex),
                    }
                    self._bridge_row.addvalue("ports", port)

        try:
            if changes:
                self._transact(edit)
        except Refused as error:
            if len(changes) == 1:
                return {
                    name: f"Open vSwitch refused a change to {name}: {error}." for name in changes
                }
            each = (self.attach({name: change}) for name, change in changes.items())
            return {name: reason for failures in each for name, reason in failures.items()}
        return {}

    def _transact(self, edit: Callable[[Any, Any], None]) -> None:
        assert self._replica is not None
        transaction = idl.Transaction(self._replica)
        try:
            edit(transaction, self._replica.tables)
        except Refused:
            transaction.abort()
            raise
        transaction.commit()
        self._until(self._replica, lambda: transaction.commit() != transaction.INCOMPLETE)
        self.catch_up()
        if transaction.commit() not in (transaction.SUCCESS, transaction.UNCHANGED):
            raise Refused(transaction.get_error())

    def _until(self, replica: _Replica, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            while replica.run():
                pass
            if not replica.is_live() or time.monotonic() > deadline:
                replica.close()
                self._replica = None
                raise SwitchUnavailable(
                    f"Open vSwitch's database does not answer at {self._path}. "
                    "Start ovsdb-server, or check [ovs] run_dir."
                )
            if done():
                return
            poller = Poller()
            replica.wait(poller)
            poller.timer_wait(1000)
            poller.block()

    def _read_bridge(self, replica: _Replica, touched_ports: list[Any]) -> set[str]:
        """Returns the names of the ports that have joined or left it."""
        bridges = replica.tables["Bridge"].rows.values()
        row = self._bridge_row = next((row for row in bridges if row.name == self._name), None)
        self.bridge = row and Bridge(
            own=_OWNER in row.external_ids,
            secure=row.fail_mode == ["secure"],
            datapath_type=row.datapath_type or "system",
            controlled=bool(row.controller),
        )
        # Reading `row.ports` takes 8 ms for each thousand, so look at just the rows that changed.
        members = row._data["ports"].values if row else {}
        names = self._sort_ports(touched_ports, members)
        if len(self._port_names) != len(members):  # A port has moved here or away, unchanged.
            names |= self._sort_ports(
                [*self._port_rows.values(), *(row.ports if row else ())], members
            )
        return names

    def _sort_ports(self, ports: list[Any], members: Container[Any]) -> set[str]:
        inside = {port.uuid: port for port in ports if Atom(UuidType, port.uuid) in members}
        left = {port.uuid for port in ports if port.uuid in self._port_names} - inside.keys()
        names = {self._port_names.pop(id) for id in left}
        for name in names:
            del self._port_rows[name]
        for id, port in inside.items():
            if id not in self._port_names:
                names.add(name := port.name)
                self._port_names[id], self._port_rows[name] = name, port
        return names

    def _read_interface(self, name: str) -> None:
        here = name in self._port_rows
        new = Interface(name=name, here=True, type="bond") if here else None
        if row := self._interface_rows.get(name):
            ids = row.external_ids
            new = Interface(
                name=name,
                here=here,
                type="" if row.type == "system" else row.type,
                iface_id=ids.get("iface-id", "").lower(),
                number=max([0, *row.ofport]),
                requested=max([0, *row.ofport_request]),
                ifindex=int(ids[_IFINDEX]) if ids.get(_IFINDEX, "").isdecimal() else 0,
                role=ids.get(_ROLE, ""),
                error="".join(row.error),
            )
        old = self.interfaces.pop(name, None)
        if old:
            self._requests[old.requested] -= 1
            if self.holders.get(old.number) == name:
                del self.holders[old.number]
        if new:
            self._requests[new.requested] += 1
            self.interfaces[name] = new
            if new.here and new.number:
                self.holders[new.number] = name
        if new != old:
            self._changed.add(name)


def _insert_port(transaction: Any, tables: Any, name: str) -> tuple[Any, Any]:
    interface = transaction.insert(tables["Interface"])
    port = transaction.insert(tables["Port"])
    interface.name = port.name = name
    port.interfaces = [interface]
    return port, interface

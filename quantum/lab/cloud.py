"""The lab as a whole. All its state is in its folder, so any process can pick it up."""

import itertools
import os
import re
import shutil
import socket
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from quantum import loader
from quantum.client import Client, Json
from quantum.errors import ApiError, LoadError, Unreachable
from quantum.hints import nearest, shown
from quantum.lab import guests, kernel, linux, machines, outside
from quantum.lab.errors import LabError
from quantum.lab.folder import Folder, Record, boot_id
from quantum.lab.guests import WIRING_SECONDS, AnyGuest, Guest, GuestRecord, TrunkGuest, if_possible
from quantum.lab.machines import SERVER_PORT, Host, Machine, Sections, Switch
from quantum.lab.nics import Nic
from quantum.lab.places import Part, Place
from quantum.lab.processes import wait_until
from quantum.plugin import Plugin

P = TypeVar("P", bound=Place)

_GUEST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_RESERVED_NAME = re.compile(r"management|trunk|public|outside|server\d*|host\d+|quantum-.*")
_DNS_LABEL = re.compile(r"(?!\d+$)[a-z0-9](?:[a-z0-9-]*[a-z0-9])?")
_SETTINGS = {
    "flat": {"physical_networks": "physnet1, public"},
    "flat_dhcp": {
        "flat_interface": "eth0",
        "fixed_range": "10.0.0.0/24",
        "public_range": outside.CIDRS[0],
    },
}
_MASQUERADE = """table ip nat {
    chain out { type nat hook postrouting priority srcnat; oifname eth1 masquerade; }
}
"""
_PLUGINS = ("basic_vlan", "vxlan", "flat", "cluster")


def _is_built(plugin: str) -> bool:
    with suppress(LoadError):
        return bool(loader.load(loader.PLUGINS, plugin, Plugin))
    return False


class Lab:
    """A server and hosts on a management network, the hosts also on `physnet1` and `public`."""

    def __init__(self, folder: Folder, record: Record) -> None:
        self.folder = folder.path
        self.url = record.url
        self.switch = record.switch
        self.datapath = record.datapath
        self.vlans = record.vlans
        self.plugin = record.plugin
        self._folder = folder
        self._record = record
        self._held = ExitStack()
        places = folder.places
        self.management = Switch(places / "management", None)
        self.trunk = Switch(places / "trunk", self.management)
        self.public_switch = Switch(places / "public", self.management)
        self.outside = outside.Outside(self.public_switch)
        self._physical = {"physnet1": self.trunk, "public": self.public_switch}
        switches = [self.management, *self._physical.values()]
        self.server = Machine(
            places / "server", machines.SERVER_NUMBER, [self.management], "server", "is listening"
        )
        self.hosts = [
            Host(places / f"host{n}", n, switches, record.switch == "ovs")
            for n in range(1, record.hosts + 1)
        ]
        self.network_hosts = [host for host in self.hosts if host.name in record.network_hosts]

    @classmethod
    def up(
        cls,
        path: Path | str,
        *,
        hosts: int = 2,
        switch: str | None = None,
        datapath: str | None = None,
        plugin: str | None = None,
        network_hosts: Collection[str] = (),
        public: bool = False,
        server_config: Sections | None = None,
        agent_config: Sections | None = None,
        detach: bool = False,
    ) -> Self:
        """Start a lab. Unless detached, it ends with this process, however that ends."""
        if not 1 <= hosts <= machines.MAX_HOSTS:
            raise LabError(f"A lab has 1 to {machines.MAX_HOSTS} hosts, not {hosts}.")
        names = [f"host{n}" for n in range(1, hosts + 1)]
        if stranger := next((name for name in network_hosts if name not in names), None):
            raise LabError(f"The lab will have no host {shown(stranger)}. Its last is {names[-1]}.")
        if plugin is not None and plugin not in (plugins := loader.installed(loader.PLUGINS)):
            raise LabError(f"No plugin {shown(plugin)} is installed. {nearest(plugin, plugins)}")
        switch, datapath, vlans = kernel.choose(switch, datapath)
        plugin = plugin or ("basic_vlan" if vlans else "vxlan")
        folder = Folder(Path(path))
        made = folder.make()
        with folder.locked(), ExitStack() as undo:
            if earlier := folder.read():
                if cls(folder, earlier).running:
                    raise LabError(
                        f"A lab is already up in {folder.path}. Run `quantum lab down`, or set "
                        "QUANTUM_LAB to another folder for a second one."
                    )
                folder.clear()
                made = earlier.folders_made
            undo.callback(folder.unmake, made)
            with socket.create_server(("127.0.0.1", 0)) as listener:
                record = Record(
                    hosts=hosts,
                    switch=switch,
                    datapath=datapath,
                    vlans=vlans,
                    plugin=plugin,
                    network_hosts=tuple(network_hosts),
                    url=f"http://127.0.0.1:{listener.getsockname()[1]}",
                    boot_id=boot_id(),
                    folders_made=made,
                )
                folder.claim(record)
                lab = cls(folder, record)
                undo.callback(lab._destroy)
                lab._build_network(listener, detach)
            lab._start_machines(server_config or {}, agent_config or {})
            if public:
                lab.public()
            undo.pop_all()
        return lab

    @classmethod
    def find(cls, path: Path | str) -> Self | None:
        """The lab in a folder, running or not."""
        folder = Folder(Path(path))
        return cls(folder, record) if (record := folder.read()) else None

    def down(self) -> None:
        """End every process, and remove every file. It can be repeated."""
        with suppress(FileNotFoundError), self._folder.locked():
            if self._folder.read() == self._record:
                self._destroy()
                self._folder.unmake(self._record.folders_made)
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.down()

    @property
    def running(self) -> bool:
        return self._record.boot_id == boot_id() and self.management.running

    @cached_property
    def token(self) -> str:
        return (self.server.state_dir / "admin.token").read_text().strip()

    @cached_property
    def api(self) -> Client:
        """The admin's client, through this machine's loopback."""
        return self._held.enter_context(Client(self.url, self.token))

    @property
    def guests(self) -> list[AnyGuest]:
        found = []
        for folder in sorted(self._folder.places.iterdir()):
            with suppress(FileNotFoundError, NotADirectoryError):
                found.append(self._guest(folder, GuestRecord.read(folder)))
        return found

    def place(self, name: str) -> Place:
        switches = [self.management, *self._physical.values()]
        everywhere = [*switches, self.outside, self.server, *self.hosts, *self.guests]
        return _named("place", name, everywhere)

    def host(self, name: str) -> Host:
        return _named("host", name, self.hosts)

    def network(self, *cidrs: str, subnet: Json | None = None, **fields: Any) -> Json:
        """Make a network with a subnet for each CIDR. Each gets the fields in `subnet`."""
        with ExitStack() as undo:
            network_id = self.api.create("network", fields)["id"]
            undo.callback(if_possible, self.api.delete, "network", network_id)
            for cidr in cidrs:
                version = 6 if ":" in cidr else 4
                own = {"network_id": network_id, "cidr": cidr, "ip_version": version}
                given = (subnet or {}).items()
                fit = {key: v for key, v in given if version == 6 or not key.startswith("ipv6_")}
                self.api.create("subnet", own | fit)
            undo.pop_all()
        return self.api.get("network", network_id)

    def trunk_network(self, *cidrs: str, **fields: Any) -> Json:
        """A network that the trunk carries: a VLAN, or else the one flat network that it can."""
        return self.network(*cidrs, **_on("physnet1", "vlan" if self.vlans else "flat"), **fields)

    def public(self) -> Json:
        """The external network, which is made if need be. `outside` is at its gateway."""
        self.outside.start()
        if found := self.api.list("network", **_on("public", "flat")):
            return found[0]
        fields = {"router:external": True, "is_default": True, **_on("public", "flat")}
        return self.network(*outside.CIDRS, subnet={"enable_dhcp": False}, name="public", **fields)

    def port(self, network: Json, host: Host | None = None, **fields: Any) -> Json:
        """Make a port, and bind it if given a host."""
        binding = {"binding:host_id": host.name} if host else {}
        return self.api.create("port", binding, network_id=network["id"], **fields)

    def wait_for_port(self, port_id: str, status: str, seconds: float = WIRING_SECONDS) -> Json:
        return guests.wait_for_port(self.api, port_id, status, seconds)

    def guest(
        self,
        on: Json | Sequence[Json],
        host: Host,
        name: str | None = None,
        *,
        static: bool = False,
        wait: bool = True,
        seconds: float = WIRING_SECONDS,
    ) -> Guest:
        """Boot a guest `on` a network or a port, or on several. A failure leaves nothing."""
        with ExitStack() as undo:
            folder = self._reserve(name)
            undo.callback(shutil.rmtree, folder)
            record = GuestRecord(nics=self._nics(on, host, name, folder, static, undo))
            record.write(folder)
            guest = Guest(folder, host, host, record, self.api)
            guest.start(wait=wait, seconds=seconds)
            undo.pop_all()
        return guest

    def trunk_guest(
        self,
        on: Json | Sequence[Json],
        name: str | None = None,
        *,
        static: bool = False,
        wait: bool = True,
        seconds: float = WIRING_SECONDS,
    ) -> TrunkGuest:
        """Boot a guest that is cabled straight to the trunk. Its port is bound on no host."""
        with ExitStack() as undo:
            folder = self._reserve(name)
            undo.callback(shutil.rmtree, folder)
            record = GuestRecord(nics=self._nics(on, None, name, folder, static, undo))
            guest = TrunkGuest(folder, self._physical, record, self.api)
            record.write(folder)
            guest.start(wait=wait, seconds=seconds)
            undo.pop_all()
        return guest

    def hardware_gateway(self, network: Json, name: str | None = None) -> TrunkGuest:
        """A router that is not Quantum's, at the network's gateway addresses, with NAT to `public`.

        It has no port on that network. `interfaces[1]` is its side on `public`.
        """
        with ExitStack() as undo:
            folder = self._reserve(name)
            undo.callback(shutil.rmtree, folder)
            outer, inner = self._nics([self.public(), network], None, None, folder, True, undo)
            self.api.delete("port", inner.vif.port_id)  # It only showed what the network is like.
            gateways = tuple(
                replace(one, ip_address=one.gateway_ip, gateway_ip=None, host_routes=())
                for one in inner.vif.addresses
                if one.gateway_ip
            )
            record = GuestRecord(nics=(Nic(vif=replace(inner.vif, addresses=gateways)), outer))
            gateway = TrunkGuest(folder, self._physical, record, self.api)
            record.write(folder)
            gateway.start()
            undo.callback(gateway.stop)
            gateway.call(linux.sysctl, {"ipv4/ip_forward": 1, "ipv6/conf/all/forwarding": 1})
            gateway.run("nft", "-f", "-", input=_MASQUERADE)
            undo.pop_all()
        return gateway

    def _nics(
        self,
        on: Json | Sequence[Json],
        host: Host | None,
        name: str | None,
        folder: Path,
        static: bool,
        undo: ExitStack,
    ) -> tuple[Nic, ...]:
        nics = []
        for each in [on] if isinstance(on, dict) else on:
            if owns_port := "mac_address" not in each:
                fields = {"name": folder.name, "device_id": folder.name}
                if name and _DNS_LABEL.fullmatch(name.lower()) and "dns_domain" in each:
                    fields["dns_name"] = name.lower()
                port = self.port(each, host, **fields)
                undo.callback(if_possible, self.api.delete, "port", port["id"])
            else:
                port = self._bind(each["id"], host, undo)
            if port["binding:vif_type"] == "binding_failed":
                raise LabError(f"The port cannot be bound on {host}: {port['status_reason']}")
            nic = Nic.of(self.api, port["id"], owns_port=owns_port, static=static)
            nics.append(nic if host else replace(nic, vif=replace(nic.vif, host="", driver="")))
        return tuple(nics)

    def _guest(self, folder: Path, record: GuestRecord) -> AnyGuest:
        if not (name := record.nics[0].vif.host):
            return TrunkGuest(folder, self._physical, record, self.api)
        return Guest(folder, self.host(name), self.host(record.booted_on or name), record, self.api)

    def _reserve(self, name: str | None) -> Path:
        if name is not None and not _GUEST_NAME.fullmatch(name):
            raise LabError(
                f"{shown(name)} cannot name a guest. Use up to 63 letters, digits, dots, hyphens "
                "and underscores, starting with a letter or a digit."
            )
        if name and _RESERVED_NAME.fullmatch(name):
            raise LabError(f"The lab keeps the name '{name}' for itself. Choose another.")
        for candidate in [name] if name else (f"guest{n}" for n in itertools.count(1)):
            with suppress(FileExistsError):
                (folder := self._folder.places / candidate).mkdir()
                return folder
        raise LabError(f"There is already a guest '{name}'. `quantum lab rm {name}` removes it.")

    def _bind(self, port_id: str, host: Host | None, undo: ExitStack) -> Json:
        users = {nic.port_id: guest for guest in self.guests for nic in guest.interfaces}
        if user := users.get(port_id):
            raise LabError(f"The guest {user} has that port. `quantum lab rm {user}` frees it.")
        if host is None:
            return self.api.get("port", port_id)
        before = {"binding:host_id": self.api.get("port", port_id)["binding:host_id"]}
        port = self.api.update("port", port_id, {"binding:host_id": host.name})
        undo.callback(if_possible, self.api.update, "port", port_id, before)
        return port

    def _build_network(self, listener: socket.socket, detach: bool) -> None:
        with ExitStack() as stack:
            lifeline = None
            if not detach:
                lifeline, held = os.pipe()
                stack.callback(os.close, lifeline)
                self._held.callback(os.close, held)
            self.management.start(lifeline)
        for switch in self._physical.values():
            switch.start()
        address = machines.management_address(machines.RELAY_NUMBER)
        self.management.ip(f"address add {address}/24 dev management")
        relay = [*machines.PYTHON, "quantum.lab.relay", self.server.address, str(SERVER_PORT)]
        Part(self.management, "relay", relay).start(stdin=listener.fileno())

    def _start_machines(self, server_config: Sections, agent_config: Sections) -> None:
        plugins = dict.fromkeys([self.plugin, *filter(_is_built, _PLUGINS)])
        server = {
            "listen": f"{self.server.address}:{SERVER_PORT}",
            "allow_plain_http": "true",
            "state_dir": self.server.inside / "state",
            "plugins": ", ".join(plugins),
        }
        own: dict[str, dict[str, Any]] = {
            "server": server,
            "metadata": {"address": machines.METADATA_ADDRESS},
        }
        enabled = str(server_config.get("server", {}).get("plugins", server["plugins"]))
        own |= {name: _SETTINGS[name] for name in re.findall(r"\w+", enabled) if name in _SETTINGS}
        self.server.configure(own, server_config)
        pool = ThreadPoolExecutor(8)
        try:
            serving = pool.submit(self.server.start)
            starts = [
                pool.submit(self._start_host, host, serving.result, agent_config)
                for host in self.hosts
            ]
            for start in (serving, *starts):
                start.result()
        except BaseException as error:
            self.management.close()  # Ends the others' waiting.
            if isinstance(error, ApiError | Unreachable):
                raise self.server.daemon.failure(f"failed a request ({error})") from error
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _start_host(self, host: Host, wait_for_server: Callable[[], None], more: Sections) -> None:
        began = time.monotonic()
        host.power_on()
        for part in host.parts[:-1]:
            part.start()
        wait_for_server()
        with Client(self.url, self.token) as api:
            agent = {
                "server": f"http://{self.server.address}:{SERVER_PORT}",
                "token": api.create("token", role="agent", hosts=[host.name])["secret"],
                "host": host.name,
                "switch": self.switch,
                "state_dir": host.inside / "state",
                "uplinks": "physnet1:eth1, public:eth2",
                "tunnel_address": host.address,
                "network_host": str(host in self.network_hosts).lower(),
                "hypervisor": "netns",
            }
            ovs = {"ovs": {"datapath_type": self.datapath}} if self.datapath else {}
            host.configure({"agent": agent, **ovs}, more)
            # An agent whose switch does not work tries for ever. How long the server took to
            # start shows how long a sound agent can need on this machine.
            host.agent.start(seconds=30 + 10 * (time.monotonic() - began))
            if not wait_until(lambda: api.list("agent", host=host.name), 30):
                raise host.agent.failure("did not register")

    def _destroy(self) -> None:
        if self.running:
            self.management.close()
        self._held.close()
        self._folder.clear()


def _on(physical_network: str, kind: str) -> Json:
    return {"provider:network_type": kind, "provider:physical_network": physical_network}


def _named(noun: str, name: str, places: Iterable[P]) -> P:
    by_name = {place.name: place for place in places}
    if name not in by_name:
        raise LabError(f"The lab has no {noun} {shown(name)}. {nearest(name, by_name)}")
    return by_name[name]

"""The lab as a whole. All its state is in its folder, so any process can pick it up."""

import socket
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from quantum import loader
from quantum.client import Client, Json
from quantum.errors import SecurityGroupRuleExists
from quantum.hints import nearest, shown
from quantum.lab import guests, kernel, machines, outside, sshd, startup
from quantum.lab.booting import Boot
from quantum.lab.errors import LabError
from quantum.lab.folder import Folder, Record, boot_id
from quantum.lab.guests import WIRING_SECONDS, AnyGuest, Guest, GuestRecord, TrunkGuest, if_possible
from quantum.lab.machines import Host, Machine, Sections, Switch
from quantum.lab.nics import Nic
from quantum.lab.places import Place
from quantum.lab.processes import wait_until

P = TypeVar("P", bound=Place)


class Lab:
    """A server and hosts on a management network, the hosts also on `physnet1` and `public`."""

    def __init__(self, folder: Folder, record: Record) -> None:
        self.folder = folder.path
        self.url = record.url
        self.switch = record.switch
        self.datapath = record.datapath
        self.vlans = record.vlans
        self.filters = record.filters
        """Whether the networks that it makes have port security."""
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
                    filters=kernel.can_filter(switch),
                    plugin=plugin,
                    network_hosts=tuple(network_hosts),
                    url=f"http://127.0.0.1:{listener.getsockname()[1]}",
                    boot_id=boot_id(),
                    folders_made=made,
                )
                folder.claim(record)
                lab = cls(folder, record)
                undo.callback(lab._destroy)
                startup.build_network(lab, listener, None if detach else lab._held)
            startup.start_machines(lab, server_config or {}, agent_config or {})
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
        if not self.filters:
            fields.setdefault("port_security_enabled", False)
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
        network = self.api.create(
            "network", fields, name="public", port_security_enabled=self.filters
        )
        gateways = (self.outside.address, self.outside.address6)
        for version, cidr, gateway in zip((4, 6), outside.CIDRS, gateways, strict=True):
            subnet = {"ip_version": version, "cidr": cidr, "gateway_ip": gateway}
            self.api.create("subnet", subnet, network_id=network["id"], enable_dhcp=False)
        return self.api.get("network", network["id"])

    def router(self, *networks: Json, **fields: Any) -> Json:
        """Make a router between `public` and each subnet of these networks that has a gateway."""
        outward = {"external_gateway_info": {"network_id": self.public()["id"]}}
        with ExitStack() as undo:
            router = self.api.create("router", outward | fields)
            undo.callback(if_possible, self.api.delete, "router", router["id"])

            def change(verb: str, subnet: Json) -> None:
                path = f"/routers/{router['id']}/{verb}_router_interface"
                self.api.request("PUT", path, {"subnet_id": subnet["id"]}, reply=dict)

            for network in networks:
                for subnet in self.api.list("subnet", network_id=network["id"]):
                    if subnet["gateway_ip"]:
                        change("add", subnet)
                        undo.callback(if_possible, change, "remove", subnet)
            undo.pop_all()
        return router

    def floating_ip(self, guest: AnyGuest, seconds: float = WIRING_SECONDS) -> str:
        """The guest's floating IP, which is made if need be. It returns once that is ACTIVE."""
        with ExitStack() as undo:
            if not (found := self.api.list("floatingip", port_id=guest.port_id)):
                fields = {"floating_network_id": self.public()["id"], "port_id": guest.port_id}
                owner = self.api.get("port", guest.port_id)["project_id"]
                found = [self.api.create("floatingip", fields, project_id=owner)]
                undo.callback(if_possible, self.api.delete, "floatingip", found[0]["id"])
            id, address = found[0]["id"], str(found[0]["floating_ip_address"])
            if not wait_until(
                lambda: self.api.get("floatingip", id)["status"] == "ACTIVE", seconds
            ):
                raise LabError(
                    f"{address} is not ACTIVE after {seconds:g} s. See that {guest} is on, and "
                    "that a host runs its router: `quantum lab status`."
                )
            undo.pop_all()
        return address

    def allow(
        self,
        protocol: str | None = None,
        ports: tuple[int, int] | None = None,
        source: str | None = None,
        project_id: str = "admin",
    ) -> None:
        """Let these connections in to every guest that has a project's default security group."""
        (group,) = self.api.list("security_group", name="default", project_id=project_id)
        low, high = ports or (None, None)
        for prefix in ("0.0.0.0/0", "::/0") if source is None else (source,):
            with suppress(SecurityGroupRuleExists):
                self.api.create(
                    "security_group_rule",
                    project_id=project_id,
                    security_group_id=group["id"],
                    direction="ingress",
                    ethertype="IPv6" if ":" in prefix else "IPv4",
                    protocol=protocol,
                    port_range_min=low,
                    port_range_max=high,
                    remote_ip_prefix=prefix,
                )

    def port(self, network: Json, host: Host | None = None, **fields: Any) -> Json:
        """Make a port, and bind it if given a host."""
        binding = {"binding:host_id": host.name} if host else {}
        return self.api.create("port", binding, network_id=network["id"], **fields)

    def wait_for_port(self, port_id: str, status: str, seconds: float = WIRING_SECONDS) -> Json:
        return guests.wait_for_port(self.api, port_id, status, seconds)

    def guest(
        self,
        on: Json | Sequence[Json] | None,
        host: Host,
        name: str | None = None,
        *,
        project_id: str = "admin",
        ssh_keys: Sequence[str] = (),
        static: bool = False,
        wait: bool = True,
        seconds: float = WIRING_SECONDS,
    ) -> Guest:
        """Boot a guest `on` a network or a port, on several, or on the plugin's choice.

        A failure leaves nothing but a network that the plugin built.
        """
        with ExitStack() as undo:
            boot = Boot(self, self._folder.places, name, undo, project_id)
            if ssh_keys:
                sshd.authorize(boot.folder, ssh_keys)
            on = boot.chosen_network(host) if on is None else on
            record = GuestRecord(nics=boot.nics(on, host, static))
            record.write(boot.folder)
            guest = Guest(boot.folder, host, host, record, self.api)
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
            boot = Boot(self, self._folder.places, name, undo)
            record = GuestRecord(nics=boot.nics(on, None, static))
            guest = TrunkGuest(boot.folder, self._physical, record, self.api)
            record.write(boot.folder)
            guest.start(wait=wait, seconds=seconds)
            undo.pop_all()
        return guest

    def hardware_gateway(self, network: Json, name: str | None = None) -> TrunkGuest:
        """A router that is not Quantum's, at the network's gateway addresses, with NAT to `public`.

        It has no port on that network. `interfaces[1]` is its side on `public`.
        """
        with ExitStack() as undo:
            boot = Boot(self, self._folder.places, name, undo)
            outer, inner = boot.nics([self.public(), network], None, static=True)
            self.api.delete("port", inner.vif.port_id)  # It only showed what the network is like.
            gateways = tuple(
                replace(one, ip_address=one.gateway_ip, gateway_ip=None, host_routes=())
                for one in inner.vif.addresses
                if one.gateway_ip
            )
            record = GuestRecord(
                nics=(Nic(vif=replace(inner.vif, addresses=gateways)), outer), routes=True
            )
            gateway = TrunkGuest(boot.folder, self._physical, record, self.api)
            record.write(boot.folder)
            gateway.start()
            undo.pop_all()
        return gateway

    def _guest(self, folder: Path, record: GuestRecord) -> AnyGuest:
        if not (name := record.nics[0].vif.host):
            return TrunkGuest(folder, self._physical, record, self.api)
        return Guest(folder, self.host(name), self.host(record.booted_on or name), record, self.api)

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

"""The driver's verbs."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from quantum.errors import LoadError, PlugError, PlugUncertain
from quantum.model import Segment
from quantum.vif import Nic, RemoteDriver, Vif
from quantum_vif_drivers.esx import cards, inventory
from quantum_vif_drivers.esx.groups import Link, PortGroup, Wanted, distributed_vlan
from quantum_vif_drivers.esx.inventory import Guest, Site, UnknownHost
from quantum_vif_drivers.esx.session import Found, Session, follow, reason, sdk, vim, vmodl
from quantum_vif_drivers.esx.settings import EsxSettings

_MOST_CHANGES = 4  # A plug needs at most three: add the NIC, move it to a remade group, connect it.
_ALL_VLANS = 4095


class EsxDriver(RemoteDriver):
    """NICs and port groups on an ESX host, or through vCenter.

    An instance is a guest's instance UUID, BIOS UUID or name. A host has its vSphere name.
    """

    Settings = EsxSettings
    settings: EsxSettings

    def __init__(self, settings: EsxSettings) -> None:
        if sdk is None:
            raise LoadError("The VIF driver 'esx' needs pyvmomi: pip install 'quantum-net[esx]'")
        super().__init__(settings)
        self._session = Session(settings)

    def plug(self, vif: Vif, instance: str) -> bool:
        with _explained(f"plug port {vif.port_id} into {instance!r}"):
            cards.check_mac(vif)
            site, group = self._group(vif.host, vif.segment)
            found = inventory.find_guest(self._session, instance)
            if found is None:
                raise PlugError("vSphere has no guest with that name or UUID.")
            tried: list[cards.Change] = []

            def next_change(guest: Guest) -> cards.Change | None:
                self._check_host(guest, site)
                cards.check_room(guest, vif)
                return cards.to_plug(guest, vif, group.ensure(vif.mtu))

            def undo() -> None:
                if any(change.operation == "add" for change in tried):
                    now = inventory.read_guest(self._session, found.ref)
                    self._settle(now, lambda guest: cards.to_unplug(guest, vif), [])
                group.undo()

            with _undone_by(undo):
                plugged = self._settle(found, next_change, tried)
                if plugged is None:
                    raise PlugError("The guest was deleted meanwhile.")
            return cards.is_live(plugged, cards.of_port(plugged, vif))

    def unplug(self, vif: Vif, instance: str) -> None:
        with _explained(f"unplug port {vif.port_id} from {instance!r}"):
            found = inventory.find_guest(self._session, instance) or self._renamed(vif)
            if not vif.host:
                self._settle(found, lambda guest: cards.to_unplug(guest, vif), [])
                return
            try:
                site = inventory.find_site(self._session, vif.host)
            except UnknownHost:
                if found and cards.of_port(found, vif):
                    raise
                return

            def next_change(guest: Guest) -> cards.Change | None:
                if change := cards.to_unplug(guest, vif):
                    self._check_host(guest, site)
                return change

            self._settle(found, next_change, [])
            try:
                wanted = Wanted.of(vif.segment, self.settings.switches)
            except PlugError:
                return  # No group of such a segment is this driver's.
            PortGroup(self._session, site, wanted).release()

    def describe(self, vif: Vif) -> str:
        """A `VirtualDeviceConfigSpec`. Makes a distributed group, as the NIC must give its key."""
        with _explained(f"describe port {vif.port_id}"):
            cards.check_mac(vif)
            _, group = self._group(vif.host, vif.segment)
            with _undone_by(group.undo):
                link = group.link(vif.mtu)
            return json.dumps(cards.as_json(cards.add(vif, link, connected=False)), indent=2)

    def uplinks(self) -> Mapping[str, str]:
        return dict(self.settings.switches)

    def prepare(self, host: str, segment: Segment, mtu: int) -> None:
        with _explained(f"make the port group for {host!r}"):
            _, group = self._group(host, segment)
            with _undone_by(group.undo):
                group.ensure(mtu)

    def release(self, host: str, segment: Segment) -> None:
        with _explained(f"remove the port group from {host!r}"), suppress(UnknownHost):
            _, group = self._group(host, segment)
            if users := group.release():
                raise PlugError(f"{group.name} is in use by {', '.join(users)}. Unplug that first.")

    def nics(self, host: str) -> Sequence[Nic]:
        with _explained(f"list the NICs on {host!r}"):
            site = inventory.find_site(self._session, host)
            found = self._session.read(
                [site.host.ref, site.host.network_system],
                {
                    vim.VirtualMachine: inventory.GUEST_PATHS,
                    vim.host.NetworkSystem: ["networkInfo.portgroup"],
                    vim.dvs.DistributedVirtualPortgroup: [
                        "key",
                        "config.defaultPortConfig",
                        "config.distributedVirtualSwitch",
                    ],
                },
                follow(vim.HostSystem, "vm", follow(vim.VirtualMachine, "network")),
            )
        places = self._places(site, found)
        return [
            Nic(
                instance=guest.uuid,
                device=card.deviceInfo.label if card.deviceInfo else str(card.key),
                mac_address=cards.mac_of(card),
                live=cards.is_live(guest, card),
                physical_network=physical_network,
                vlan=vlan,
            )
            for guest in inventory.guests_in(found)
            if not guest.template
            for card in guest.cards
            for physical_network, vlan in [places.get(Link.of(card), (None, None))]
        ]

    def connect(self, nic: Nic, connected: bool) -> None:
        def next_change(guest: Guest) -> cards.Change | None:
            same = [card for card in guest.cards if cards.mac_of(card) == nic.mac_address.lower()]
            if len(same) > 1:
                same = [card for card in same if card.deviceInfo.label == nic.device]
            if not same and connected:
                raise PlugError("The guest has no such NIC.")
            return cards.to_connect(guest, same[0], connected) if same else None

        verb = "connect" if connected else "disconnect"
        with _explained(f"{verb} the NIC {nic.mac_address} of {nic.instance!r}"):
            found = inventory.find_guest(self._session, nic.instance)
            if self._settle(found, next_change, []) is None and connected:
                raise PlugError("vSphere has no guest with that UUID.")

    def close(self) -> None:
        self._session.close()

    def _group(self, host: str, segment: Segment) -> tuple[Site, PortGroup]:
        wanted = Wanted.of(segment, self.settings.switches)
        site = inventory.find_site(self._session, host)
        return site, PortGroup(self._session, site, wanted)

    def _renamed(self, vif: Vif) -> Guest | None:
        """Whichever guest has the port's NIC."""
        everything = self._session.read_all({vim.VirtualMachine: inventory.GUEST_PATHS})
        guests = (guest for guest in inventory.guests_in(everything) if not guest.template)
        return next((guest for guest in guests if cards.to_unplug(guest, vif)), None)

    def _check_host(self, guest: Guest, site: Site) -> None:
        if guest.host not in (None, site.host.ref):
            name = (self._session.read_one(guest.host, "name") or {}).get("name", "")
            raise PlugError(
                f"The guest is on the host {inventory.plain(name)!r}, but the port is bound to "
                f"{site.host.name!r}. Plug it, or bind its port, where the guest is."
            )

    def _settle(
        self,
        guest: Guest | None,
        next_change: Callable[[Guest], cards.Change | None],
        tried: list[cards.Change],
    ) -> Guest | None:
        """Change the guest until it is read back as needing nothing. None if it has gone.

        Each change names the version that it was worked out from, so that of two racing callers
        one is refused and looks again. `tried` gathers the changes that may have taken effect.
        """
        refusal, refused_for = None, None
        for _ in self._session.attempts():
            if guest is None or (change := next_change(guest)) is None:
                return guest
            if refusal and refused_for == Link.of(change.device):
                raise refusal
            if len(tried) == _MOST_CHANGES:
                raise PlugError(
                    "vSphere accepts the change to the NIC, but does not show it. "
                    "Look at the guest's events, and at whether its switch has a free port."
                )
            spec = vim.vm.ConfigSpec(changeVersion=guest.version, deviceChange=[change])
            tried.append(change)
            refusal = None
            try:
                self._session.run(guest.ref, "ReconfigVM_Task", spec)
            except (vim.fault.ConcurrentAccess, vim.fault.TaskInProgress):
                tried.pop()
            except vmodl.MethodFault as fault:
                # It stands, unless a racing call has removed the guest or replaced the group.
                refusal, refused_for = fault, Link.of(change.device)
            guest = inventory.read_guest(self._session, guest.ref)
        if guest is None or next_change(guest) is None:
            return guest
        raise refusal or PlugError(
            f"Other tasks kept the guest busy for {self.settings.timeout:g} s. Try again."
        )

    def _places(self, site: Site, found: Found) -> dict[Link | None, tuple[str | None, int | None]]:
        """The physical network and VLAN of each group. A trunk must not pass for a flat network."""
        networks = {switch: network for network, switch in self.settings.switches.items()}
        places: dict[Link | None, tuple[str | None, int | None]] = {}
        for group in found.get(site.host.network_system, {}).get("networkInfo.portgroup", ()):
            if (spec := group.spec).vlanId != _ALL_VLANS:
                places[Link(spec.name)] = networks.get(spec.vswitchName), spec.vlanId or None
        switches = {switch.ref: switch for switch in site.switches}
        for values in inventory.only(vim.dvs.DistributedVirtualPortgroup, found).values():
            switch = switches.get(values.get("config.distributedVirtualSwitch"))
            if switch and (vlan := distributed_vlan(values)) is not None:
                places[Link(values["key"], switch.uuid)] = networks.get(switch.name), vlan or None
        return places


def _words(error: Exception) -> str:
    return str(error) if isinstance(error, PlugError) else reason(error)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except (PlugError, vmodl.MethodFault) as error:
        kind = PlugUncertain if isinstance(error, PlugUncertain) else PlugError
        raise kind(f"Cannot {action}. {_words(error)}") from error


@contextmanager
def _undone_by(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        try:
            undo()
        except (PlugError, vmodl.MethodFault) as second:
            if isinstance(error, (PlugError, vmodl.MethodFault)):
                raise PlugUncertain(
                    f"{_words(error)} Undoing it failed too, so unplug the port or release the "
                    f"network later: {_words(second)}"
                ) from error
        raise

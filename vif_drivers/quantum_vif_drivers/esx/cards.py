"""Works out the changes to a guest's NICs. Nothing here makes a request."""

import re
from typing import Any

from quantum.errors import PlugError
from quantum.vif import Vif
from quantum_vif_drivers.esx.groups import Link
from quantum_vif_drivers.esx.inventory import Card, Guest
from quantum_vif_drivers.esx.session import vim, vmodl

_MOST_NICS = 10
_UNICAST = re.compile(r"[0-9a-f][02468ace](:[0-9a-f]{2}){5}")
_RESERVED = re.compile(r"00:50:56:[4-9a-f]")

Change = Any  # A vim.vm.device.VirtualDeviceSpec.


def mac_of(card: Card) -> str:
    return str(card.macAddress or "").lower()


def is_live(guest: Guest, card: Card) -> bool:
    return bool(guest.running and card.connectable and card.connectable.connected)


def of_port(guest: Guest, vif: Vif) -> Card | None:
    return next((card for card in guest.cards if card.externalId == vif.port_id), None)


def check_mac(vif: Vif) -> None:
    mac = vif.mac_address.lower()
    if not _UNICAST.fullmatch(mac) or _RESERVED.match(mac):
        raise PlugError(
            f"vSphere does not let a NIC be given the MAC {mac!r}. Give the port a unicast one "
            "outside 00:50:56:40:00:00 to 00:50:56:ff:ff:ff."
        )


def check_room(guest: Guest, vif: Vif) -> None:
    """Refuse a guest that neither has the port's NIC nor can take it."""
    mac = vif.mac_address.lower()
    if ours := of_port(guest, vif):
        if mac_of(ours) != mac:
            raise PlugError(
                f"The port's NIC has the MAC {mac_of(ours)}, not {mac}. Unplug the port first."
            )
    elif any(mac_of(card) == mac for card in guest.cards):
        raise PlugError(
            f"The guest has a NIC with the MAC {mac} that was not made for this port. "
            "Remove that NIC, or use another port."
        )
    elif len(guest.cards) >= _MOST_NICS:
        raise PlugError(
            f"The guest has {_MOST_NICS} NICs, the most that vSphere allows. Remove one."
        )


def add(vif: Vif, link: Link, connected: bool) -> Change:
    card = vim.vm.device.VirtualVmxnet3(
        key=-1,
        addressType="manual",
        macAddress=vif.mac_address,
        externalId=vif.port_id,
        backing=link.backing(),
        connectable=vim.vm.device.VirtualDevice.ConnectInfo(
            startConnected=True, connected=connected, allowGuestControl=False
        ),
    )
    return _change("add", card)


def to_plug(guest: Guest, vif: Vif, link: Link) -> Change | None:
    """The next step towards a plugged port. A cable that `connect` pulled stays out."""
    card = of_port(guest, vif)
    if card is None:
        return add(vif, link, guest.running)
    if Link.of(card) != link:
        card.backing = link.backing()
        return _change("edit", card)
    return to_connect(guest, card, True) if card.connectable.startConnected else None


def to_unplug(guest: Guest, vif: Vif) -> Change | None:
    card = of_port(guest, vif)
    return _change("remove", card) if card else None


def to_connect(guest: Guest, card: Card, connected: bool) -> Change | None:
    cable = card.connectable
    # With guest control, VMware Tools could put a pulled cable back.
    control = cable.allowGuestControl and connected
    wanted = connected, connected and guest.running, control
    if (cable.startConnected, is_live(guest, card), cable.allowGuestControl) == wanted:
        return None
    cable.startConnected, cable.connected, cable.allowGuestControl = wanted
    return _change("edit", card)


def as_json(value: Any) -> Any:
    """A data object in the notation of vSphere's JSON protocol."""
    if not isinstance(value, vmodl.DynamicData):
        return value
    fields = {name: as_json(item) for name, item in vars(value).items() if item not in (None, [])}
    return {"_typeName": value._wsdlName, **fields}


def _change(operation: str, card: Card) -> Change:
    return vim.vm.device.VirtualDeviceSpec(operation=operation, device=card)

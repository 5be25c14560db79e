"""Creates, plugs, unplugs and destroys VIFs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from quantum.errors import PlugError
from quantum.vif import Nic, Vif
from quantum_vif_drivers.xenapi.pool import NULL, Pool, Record
from quantum_vif_drivers.xenapi.session import Refused, Session

_MARK = "quantum-port-id"
_FORMER_MODE = "quantum-locking-mode"
_LOCKED = "quantum-locked"  # So that an operator's own lock is never undone.


def record(vif: Vif) -> Record:
    """The argument of `VIF.create`, less `VM`, `network` and `device`."""
    # xapi stores the MTU field, but it is this key that reaches the device.
    config = {_MARK: vif.port_id, "mtu": str(vif.mtu)}
    locking: Record = {}
    if vif.locked_to is not None:
        config[_LOCKED] = "true"
        locking = {"locking_mode": "locked", **_allowed(vif.locked_to)}
    return {
        "MAC": vif.mac_address,
        "MTU": str(vif.mtu),
        "other_config": config,
        "qos_algorithm_type": "",
        "qos_algorithm_params": {},
        **locking,
    }


def check_host(pool: Pool, guest: str, host: str) -> None:
    if (actual := pool.guests[guest]["resident_on"]) not in (host, NULL):
        raise PlugError(
            f"the guest is on the host {pool.host_name(actual)}, not {pool.host_name(host)}. "
            "Plug it, or bind its port, on the host that it is on."
        )


def add(pool: Pool, vif: Vif, guest: str, network: str, undo: ExitStack) -> bool:
    session = pool.session
    if not (ref := _existing(pool, vif, guest, network)):
        _refuse_if_frozen(pool.guests[guest]["power_state"])
        if not (slots := session.call("VM.get_allowed_VIF_devices", guest)):
            raise PlugError("the guest has no free slot for another NIC. Remove one of its NICs.")
        undo.callback(remove, session, vif, guest)  # First, as the answer may be lost.
        place = {"VM": guest, "network": network, "device": min(slots, key=int)}
        ref = session.call("VIF.create", record(vif) | place)
    # Read again, as the guest may have started or stopped meanwhile.
    state = session.call("VM.get_power_state", guest)
    nic = session.call("VIF.get_record", ref)
    if nic["other_config"].get("mtu") != str(vif.mtu):
        _set_key(session, ref, "mtu", str(vif.mtu))
    if state != "Halted" and not nic["currently_attached"]:
        _refuse_if_frozen(state)
        session.call("VIF.plug", ref)
        nic["currently_attached"] = True
    return _is_live(pool, nic, state)


def ours(pool: Pool, vif: Vif, guest: str) -> list[str]:
    return [ref for ref, nic in pool.vifs.items() if nic["VM"] == guest and _is_ours(nic, vif)]


def remove(session: Session, vif: Vif, guest: str) -> None:
    pool = Pool(session)
    for ref in ours(pool, vif, guest):
        if not pool.vifs[ref]["currently_attached"]:
            try:
                session.call("VIF.destroy", ref)
                continue
            except Refused as error:
                if error.code != "OPERATION_NOT_ALLOWED":  # The guest has just started.
                    raise
        _refuse_if_frozen(session.call("VM.get_power_state", guest))
        session.call("VIF.unplug", ref)
        session.call("VIF.destroy", ref)


def listed(pool: Pool, host: str, devices: Mapping[str, str]) -> list[Nic]:
    vifs = pool.vifs_of(host)  # Before the PIFs, so that a new NIC's VLAN is among them.
    tags = {pif["network"]: int(pif["VLAN"]) for pif in pool.pifs.values()}
    physical = {
        pif["network"]: name
        for name, device in devices.items()
        for pif in pool.trunks(device) + pool.vlans_on(device)
    }
    return [
        Nic(
            instance=pool.guests[nic["VM"]]["uuid"],
            device=nic["uuid"],
            mac_address=nic["MAC"].lower(),
            live=_is_live(pool, nic, pool.guests[nic["VM"]]["power_state"]),
            physical_network=physical.get(nic["network"]),
            vlan=tag if (tag := tags.get(nic["network"], -1)) > 0 else None,
            locked_to=_locked_to(pool, nic),
        )
        for nic in vifs
    ]


def connect(pool: Pool, uuid: str, connected: bool) -> None:
    """By locking mode: an unplugged VIF would come back when its guest restarts."""
    session = pool.session
    try:
        ref = session.call("VIF.get_by_uuid", uuid)
    except Refused as error:
        if error.code == "UUID_INVALID" and not connected:
            return
        raise
    nic = session.call("VIF.get_record", ref)
    if not connected and nic["locking_mode"] != "disabled":
        _set_key(session, ref, _FORMER_MODE, nic["locking_mode"])
        session.call("VIF.set_locking_mode", ref, "disabled")
    elif connected and _is_disabled(pool, nic):
        # The key stays: were it removed, a concurrent call could unlock a locked NIC.
        mode = nic["other_config"].get(_FORMER_MODE, "network_default")
        if _is_disabled(pool, nic | {"locking_mode": mode}):
            mode = "unlocked"
        session.call("VIF.set_locking_mode", ref, mode)


def lock(pool: Pool, uuid: str, addresses: Sequence[str] | None) -> None:
    """A NIC that is disconnected stays so, and has the new mode when it is connected."""
    session = pool.session
    ref = session.call("VIF.get_by_uuid", uuid)
    if addresses is not None:
        _set_key(session, ref, _LOCKED, "true")
        for field, values in _allowed(addresses).items():
            session.call(f"VIF.set_{field}", ref, values)
    mode = "network_default" if addresses is None else "locked"
    if _is_disabled(pool, nic := session.call("VIF.get_record", ref)):
        _set_key(session, ref, _FORMER_MODE, mode)
    else:
        shut = _is_disabled(pool, nic | {"locking_mode": mode})
        session.call("VIF.set_locking_mode", ref, "unlocked" if shut else mode)
    if addresses is None:
        session.call("VIF.remove_from_other_config", ref, _LOCKED)


def _allowed(addresses: Sequence[str]) -> Record:
    return {
        "ipv4_allowed": [address for address in addresses if ":" not in address],
        "ipv6_allowed": [address for address in addresses if ":" in address],
    }


def _locked_to(pool: Pool, nic: Record) -> tuple[str, ...] | None:
    config = nic["other_config"]
    mode = config.get(_FORMER_MODE) if _is_disabled(pool, nic) else nic["locking_mode"]
    if mode != "locked" or _LOCKED not in config:
        return None
    return tuple(sorted(nic["ipv4_allowed"] + nic["ipv6_allowed"]))


def _existing(pool: Pool, vif: Vif, guest: str, network: str) -> str | None:
    """The guest's NIC for the port. Someone else's with its MAC could never be unplugged."""
    found = None
    for ref, nic in pool.vifs.items():
        if nic["MAC"].lower() != vif.mac_address.lower() or nic["VM"] not in pool.guests:
            continue
        if nic["VM"] == guest and nic["network"] == network and _is_ours(nic, vif):
            found = ref
        elif nic["VM"] == guest:
            raise PlugError(
                f"the guest already has a NIC with the MAC {vif.mac_address}, on another "
                f"network or not made for this port. Remove that NIC ({nic['uuid']}) first."
            )
        elif nic["network"] == network:
            raise PlugError(
                f"the guest {pool.guests[nic['VM']]['name_label']!r} already has the MAC "
                f"{vif.mac_address} on this network. Unplug it there first."
            )
    return found


def _is_ours(nic: Record, vif: Vif) -> bool:
    """A clone's NIC has the mark too, but a new MAC."""
    marked = nic["other_config"].get(_MARK) == vif.port_id
    return bool(marked and nic["MAC"].lower() == vif.mac_address.lower())


def _is_live(pool: Pool, nic: Record, state: str) -> bool:
    return state == "Running" and nic["currently_attached"] and not _is_disabled(pool, nic)


def _is_disabled(pool: Pool, nic: Record) -> bool:
    mode = nic["locking_mode"]
    if mode == "network_default":
        mode = pool.networks.get(nic["network"], {}).get("default_locking_mode")
    return bool(mode == "disabled")


def _refuse_if_frozen(state: str) -> None:
    if state not in ("Running", "Halted"):
        raise PlugError(
            f"the guest is {state.lower()}, so its NICs cannot change. "
            "Let it run, or shut it down, and try again."
        )


def _set_key(session: Session, ref: str, key: str, value: str) -> None:
    session.call("VIF.remove_from_other_config", ref, key)
    session.call("VIF.add_to_other_config", ref, key, value)

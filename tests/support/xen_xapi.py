"""A strict model of xapi's database and calls. xen.py serves it over XML-RPC.

Records hold a subset of xapi's fields, in their wire form. It is stricter than xapi in refusing
record fields that it does not know, and XML-RPC integers.
"""

import copy
import ipaddress
import re
import time
import uuid
import xmlrpc.client
from typing import NamedTuple

NULL = "OpaqueRef:NULL"
MAP = "(string -> string) map"
STRINGS = "string set"
MODE = "enum vif_locking_mode"
LOCKING_MODES = ("network_default", "locked", "unlocked", "disabled")
SLOTS = 7

# For each record that a call takes: the fields that it needs, and those that it may have.
RECORDS = {
    "network record": (
        {"other_config": MAP},
        {"name_label": "string", "name_description": "string", "MTU": "int"},
    ),
    "VIF record": (
        {
            "device": "string",
            "network": "network ref",
            "VM": "VM ref",
            "MAC": "string",
            "MTU": "int",
            "other_config": MAP,
            "qos_algorithm_type": "string",
            "qos_algorithm_params": MAP,
        },
        {"locking_mode": MODE, "ipv4_allowed": STRINGS, "ipv6_allowed": STRINGS},
    ),
}


class Failure(Exception):
    """Its arguments are the ErrorDescription."""


class Message(NamedTuple):
    parameters: dict
    """The name and type of each, after the session."""
    handler: object


MESSAGES = {}


def message(name, /, **parameters):
    def register(handler):
        MESSAGES[name] = Message(parameters, handler)
        return handler

    return register


class Xapi:
    def __init__(self):
        self.tables = {kind: {} for kind in ("pool", "host", "network", "PIF", "VLAN", "VM", "VIF")}
        self.offline = set()
        self.without_pv_drivers = set()
        self.clock_offset = 0

    def add(self, kind, **fields):
        ref = f"OpaqueRef:{uuid.uuid4()}"
        self.tables[kind][ref] = {"uuid": str(uuid.uuid4()), **fields}
        return ref

    def where(self, kind, **fields):
        table = self.tables[kind]
        return [ref for ref in table if all(table[ref][key] == fields[key] for key in fields)]

    def record(self, kind, ref):
        """A copy, with the fields that xapi derives from other tables."""
        record = copy.deepcopy(self.tables[kind][ref])
        if kind == "network":
            record["VIFs"] = self.where("VIF", network=ref)
            record["PIFs"] = self.where("PIF", network=ref)
        if kind == "PIF":
            record["VLAN_slave_of"] = self.where("VLAN", tagged_PIF=ref)
        return record

    def add_pif(self, host, device, network, **fields):
        usual = {
            "MTU": self.tables["network"][network]["MTU"],
            "VLAN": "-1",
            "physical": True,
            "management": False,
            "ip_configuration_mode": "None",
            "ipv6_configuration_mode": "None",
            "bond_slave_of": NULL,
            "bond_master_of": [],
            "VLAN_master_of": NULL,
        }
        return self.add("PIF", host=host, device=device, network=network, **usual | fields)

    def call(self, method, *arguments):
        parameters, handler = MESSAGES[method]
        for (name, kind), value in zip(parameters.items(), arguments, strict=True):
            self.check(name, kind, value)
        result = handler(self, *arguments)
        return "" if result is None else result

    def check(self, name, kind, value):
        if kind in RECORDS:
            required, optional = RECORDS[kind]
            if not isinstance(value, dict):
                raise Failure("FIELD_TYPE_ERROR", name)
            for field in required.keys() - value.keys():
                raise Failure("FIELD_TYPE_ERROR", field)
            for field in value:
                if field not in required | optional:
                    raise Failure("FIELD_TYPE_ERROR", field)
                self.check(field, (required | optional)[field], value[field])
            return
        if kind == MAP:
            good = isinstance(value, dict) and all(isinstance(v, str) for v in value.values())
        elif kind == STRINGS:
            good = isinstance(value, list) and all(isinstance(v, str) for v in value)
        elif kind == MODE:
            good = value in LOCKING_MODES
        else:
            good = isinstance(value, str) and (kind != "int" or re.fullmatch(r"-?\d+", value))
        if not good:
            raise Failure("FIELD_TYPE_ERROR", name)
        if kind.endswith(" ref") and value not in self.tables[table := kind.split()[0]]:
            raise Failure("HANDLE_INVALID", table, value)

    def reach(self, host):
        if host in self.offline:
            raise Failure("HOST_OFFLINE", host)


def _accessors(kind, *fields, other_config=False):
    this = {"self": f"{kind} ref"}

    @message(f"{kind}.get_all_records")
    def get_all_records(xapi):
        return {ref: xapi.record(kind, ref) for ref in xapi.tables[kind]}

    @message(f"{kind}.get_record", **this)
    def get_record(xapi, ref):
        return xapi.record(kind, ref)

    @message(f"{kind}.get_by_uuid", uuid="string")
    def get_by_uuid(xapi, wanted):
        for ref in xapi.where(kind, uuid=wanted):
            return ref
        raise Failure("UUID_INVALID", kind, wanted)

    for field in fields:
        message(f"{kind}.get_{field}", **this)(lambda x, ref, f=field: x.record(kind, ref)[f])
    if not other_config:
        return

    @message(f"{kind}.add_to_other_config", **this, key="string", value="string")
    def add_to(xapi, ref, key, value):
        if key in (config := xapi.tables[kind][ref]["other_config"]):
            raise Failure("MAP_DUPLICATE_KEY", kind, "other_config", ref, key)
        config[key] = value

    @message(f"{kind}.remove_from_other_config", **this, key="string")
    def remove_from(xapi, ref, key):
        xapi.tables[kind][ref]["other_config"].pop(key, None)


_accessors("pool", "other_config", other_config=True)
_accessors("host")
_accessors("network", "VIFs", "MTU")
_accessors("PIF")
_accessors("VM", "power_state")
_accessors("VIF", other_config=True)


@message("host.get_servertime", host="host ref")
def _servertime(xapi, host):
    xapi.reach(host)
    now = time.gmtime(time.time() + xapi.clock_offset)
    return xmlrpc.client.DateTime(time.strftime("%Y%m%dT%H:%M:%SZ", now))


@message("network.create", args="network record")
def _create_network(xapi, record):
    usual = {"name_label": "", "name_description": "", "MTU": "1500"}
    return xapi.add("network", **usual | record, default_locking_mode="unlocked")


@message("network.destroy", self="network ref")
def _destroy_network(xapi, network):
    if attached := xapi.where("VIF", network=network, currently_attached=True):
        raise Failure("NETWORK_CONTAINS_VIF", *attached)
    if pifs := xapi.where("PIF", network=network):
        raise Failure("NETWORK_CONTAINS_PIF", *pifs)
    for vif in xapi.where("VIF", network=network):
        del xapi.tables["VIF"][vif]
    del xapi.tables["network"][network]


@message("VLAN.create", tagged_PIF="PIF ref", tag="int", network="network ref")
def _create_vlan(xapi, tagged, tag, network):
    trunk = xapi.tables["PIF"][tagged]
    host, device = trunk["host"], trunk["device"]
    xapi.reach(host)
    for other in xapi.where("PIF", network=network, host=host):
        raise Failure("NETWORK_ALREADY_CONNECTED", host, other)
    if trunk["bond_slave_of"] != NULL:
        raise Failure("CANNOT_ADD_VLAN_TO_BOND_SLAVE", tagged)
    if trunk["VLAN"] != "-1":
        raise Failure("PIF_IS_VLAN", tagged)
    if not 0 <= int(tag) <= 4094:
        raise Failure("VLAN_TAG_INVALID", tag)
    if xapi.where("VLAN", tagged_PIF=tagged, tag=tag):
        raise Failure("PIF_VLAN_EXISTS", device)
    vlan = xapi.add("VLAN", tagged_PIF=tagged, tag=tag)
    pif = xapi.add_pif(host, device, network, VLAN=tag, physical=False, VLAN_master_of=vlan)
    xapi.tables["VLAN"][vlan]["untagged_PIF"] = pif
    return vlan


@message("VLAN.destroy", self="VLAN ref")
def _destroy_vlan(xapi, vlan):
    ref = xapi.tables["VLAN"][vlan]["untagged_PIF"]
    pif = xapi.tables["PIF"][ref]
    xapi.reach(pif["host"])
    if pif["management"]:
        raise Failure("PIF_IS_MANAGEMENT_INTERFACE", ref)
    # Only this host's running guests count, so xapi does not protect the others.
    for vif in xapi.where("VIF", network=pif["network"], currently_attached=True):
        if _vm_of(xapi, vif)["resident_on"] == pif["host"]:
            raise Failure("VIF_IN_USE", pif["network"], vif)
    del xapi.tables["PIF"][ref], xapi.tables["VLAN"][vlan]


@message("VM.get_allowed_VIF_devices", vm="VM ref")
def _free_slots(xapi, vm):
    return [str(slot) for slot in range(SLOTS) if not xapi.where("VIF", VM=vm, device=str(slot))]


@message("VIF.create", args="VIF record")
def _create_vif(xapi, record):
    if not record["device"].isdecimal():
        raise Failure("INVALID_DEVICE", record["device"])
    if not re.fullmatch(r"([0-9a-f]{2}:){5}[0-9a-f]{2}", record["MAC"].lower()):
        raise Failure("MAC_INVALID", record["MAC"])
    if xapi.where("VIF", VM=record["VM"], device=record["device"]):
        raise Failure("DEVICE_ALREADY_EXISTS", record["device"])
    allowed = {f"ipv{v}_allowed": _addresses(record.get(f"ipv{v}_allowed", []), v) for v in (4, 6)}
    usual = {"locking_mode": "network_default"}
    return xapi.add("VIF", **usual | record | allowed, currently_attached=False)


@message("VIF.plug", self="VIF ref")
def _plug(xapi, vif):
    if _vm_of(xapi, vif)["is_control_domain"]:
        raise Failure("OPERATION_NOT_ALLOWED", "no hot plug on a control domain")
    _hot_plug(xapi, vif, True, "DEVICE_ALREADY_ATTACHED")


@message("VIF.unplug", self="VIF ref")
def _unplug(xapi, vif):
    _hot_plug(xapi, vif, False, "DEVICE_ALREADY_DETACHED")


def _hot_plug(xapi, vif, attached, if_already):
    record, state = xapi.tables["VIF"][vif], _vm_of(xapi, vif)["power_state"]
    if state != "Running":
        raise Failure("VM_BAD_POWER_STATE", record["VM"], "running", state.lower())
    if record["currently_attached"] == attached:
        raise Failure(if_already, vif)
    if record["VM"] in xapi.without_pv_drivers:
        raise Failure("VM_MISSING_PV_DRIVERS", record["VM"])
    record["currently_attached"] = attached


@message("VIF.destroy", self="VIF ref")
def _destroy_vif(xapi, vif):
    has_domain = _vm_of(xapi, vif)["power_state"] in ("Running", "Paused")
    if has_domain and xapi.tables["VIF"][vif]["currently_attached"]:
        raise Failure("OPERATION_NOT_ALLOWED", "the VIF is attached to a running VM")
    del xapi.tables["VIF"][vif]


@message("VIF.set_locking_mode", self="VIF ref", value=MODE)
def _set_locking_mode(xapi, vif, mode):
    xapi.tables["VIF"][vif]["locking_mode"] = mode


@message("VIF.set_ipv4_allowed", self="VIF ref", value=STRINGS)
def _set_ipv4_allowed(xapi, vif, addresses):
    xapi.tables["VIF"][vif]["ipv4_allowed"] = _addresses(addresses, 4)


@message("VIF.set_ipv6_allowed", self="VIF ref", value=STRINGS)
def _set_ipv6_allowed(xapi, vif, addresses):
    xapi.tables["VIF"][vif]["ipv6_allowed"] = _addresses(addresses, 6)


def _addresses(texts, version):
    """No CIDRs. As a set has no order, this one comes back in another."""
    for text in texts:
        try:
            {4: ipaddress.IPv4Address, 6: ipaddress.IPv6Address}[version](text)
        except ValueError:
            raise Failure("INVALID_VALUE", f"ipv{version}_allowed", text) from None
    return sorted(set(texts), reverse=True)


def _vm_of(xapi, vif):
    return xapi.tables["VM"][xapi.tables["VIF"][vif]["VM"]]

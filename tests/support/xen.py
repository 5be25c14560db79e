"""A fake Xen pool on loopback, and what its operator can do and see. It needs no pytest.

Each host has eth0 (management), eth1 (MTU 1500), and bond0 (MTU 9000) of eth2 and eth3.
"""

import functools
import ssl
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

from quantum import certificates
from tests.support.xen_wire import PASSWORD, USERNAME, Wire
from tests.support.xen_xapi import NULL, Xapi

HOSTS = {"xen1": "127.0.0.1", "xen2": "127.0.0.2"}
DEVICES = {"physnet1": "eth1", "physnet2": "bond0"}


def _atomic(method):
    @functools.wraps(method)
    def locked(self, *arguments, **keywords):
        with self.wire.lock:
            return method(self, *arguments, **keywords)

    return locked


class XenPool:
    """A context manager. xen1 starts as the master."""

    def __init__(self, *, tls=True, certified=None):
        self.xapi = Xapi()
        self.wire = Wire(self.xapi, list(HOSTS.values()), None)
        self.hosts = {}
        self.ca_certificate = None
        self._certified = (certified or list(HOSTS.values())) if tls else None
        self._exits = ExitStack()

    def __enter__(self):
        if self._certified:
            folder = Path(self._exits.enter_context(tempfile.TemporaryDirectory()))
            self.ca_certificate, key = folder / "pool.pem", folder / "pool.key"
            pems = certificates.create(self._certified, 1)
            self.ca_certificate.write_bytes(pems[0])
            key.write_bytes(pems[1])
            self.wire.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.wire.tls.load_cert_chain(self.ca_certificate, key)
        self._install()
        self.wire.start()
        self._exits.callback(self.wire.stop)
        return self

    def __exit__(self, *error):
        self._exits.close()

    def _install(self):
        xapi = self.xapi
        self.management = self.add_network("Management")
        eth1, eth2, eth3 = (self.add_network(f"Network {n}") for n in (1, 2, 3))
        bonded = self.add_network("Bond 2+3", mtu=9000)
        for name in HOSTS:
            host = self.hosts[name] = xapi.add("host", name_label=name, hostname=f"{name}.test")
            bond = f"OpaqueRef:{uuid.uuid4()}"
            xapi.add_pif(
                host, "eth0", self.management, management=True, ip_configuration_mode="DHCP"
            )
            xapi.add_pif(host, "eth1", eth1)
            xapi.add_pif(host, "eth2", eth2, bond_slave_of=bond)
            xapi.add_pif(host, "eth3", eth3, bond_slave_of=bond)
            xapi.add_pif(host, "bond0", bonded, physical=False, bond_master_of=[bond])
            self.add_guest(f"dom0 of {name}", name, is_control_domain=True)
        self.add_guest("Debian", state="Halted", is_a_template=True)
        pool = xapi.add("pool", master=self.hosts["xen1"], other_config={})
        self.record = xapi.tables["pool"][pool]

    def url(self, host="xen1"):
        return f"{'https' if self.wire.tls else 'http'}://{HOSTS[host]}:{self.wire.port}"

    def settings(self, **changes):
        """The keywords for `load_driver`."""
        trust = {"ca_certificate": self.ca_certificate} if self.ca_certificate else {}
        login = {"url": self.url(), "username": USERNAME, "password": PASSWORD}
        return {**login, **trust, "timeout": 20, "devices": DEVICES, **changes}

    def config(self, **changes):
        """The same, as a section of a config file."""
        settings = self.settings(**changes)
        settings["devices"] = ", ".join(map(":".join, settings["devices"].items()))
        return "[xenapi]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items())

    @_atomic
    def elect(self, host):
        """Make another host the master. Sessions do not survive it."""
        self.wire.master = HOSTS[host]
        self.record["master"] = self.hosts[host]
        self.wire.sessions.clear()

    @_atomic
    def add_guest(self, name, host="xen1", state="Running", *, pv_drivers=True, **fields):
        kinds = {"is_a_template": False, "is_a_snapshot": False, "is_control_domain": False}
        guest = Guest(self, self.xapi.add("VM", name_label=name, **kinds | fields), host)
        guest.set_state(state)
        if not pv_drivers:
            self.xapi.without_pv_drivers.add(guest.ref)
        return guest

    @_atomic
    def add_network(self, name, vlan=None, device="eth1", hosts=HOSTS, mtu=1500):
        record = {"name_label": name, "MTU": str(mtu), "other_config": {}}
        network = self.xapi.call("network.create", record)
        for host in hosts if vlan else ():
            (trunk,) = self.xapi.where("PIF", host=self.hosts[host], device=device, VLAN="-1")
            self.xapi.call("VLAN.create", trunk, str(vlan), network)
        return network

    @_atomic
    def links(self, network):
        """(host, device, VLAN id) for each of a network's PIFs."""
        names = {ref: name for name, ref in self.hosts.items()}
        pifs = (self.xapi.tables["PIF"][ref] for ref in self.xapi.where("PIF", network=network))
        return sorted((names[pif["host"]], pif["device"], int(pif["VLAN"])) for pif in pifs)

    @_atomic
    def networks(self):
        """(name, links) for each network but those that the pool was installed with."""
        records = self.xapi.tables["network"]
        found = ((record["name_label"], self.links(ref)) for ref, record in records.items())
        return sorted(each for each in found if not any(tag < 0 for *_, tag in each[1]))

    def vlans(self, host="xen1"):
        return [tag for _, links in self.networks() for on, _, tag in links if on == host]


class Guest:
    def __init__(self, pool, ref, host):
        self.pool, self.xapi, self.wire = pool, pool.xapi, pool.wire
        self.ref, self.host = ref, host
        self.record = pool.xapi.tables["VM"][ref]
        self.name, self.uuid = self.record["name_label"], self.record["uuid"]

    @_atomic
    def nics(self):
        """Its VIFs' own records."""
        return [self.xapi.tables["VIF"][ref] for ref in self.xapi.where("VIF", VM=self.ref)]

    def macs(self):
        return [nic["MAC"].lower() for nic in self.nics()]

    def vlans(self):
        return self.pool.vlans(self.host)

    @_atomic
    def link(self, mac):
        """A NIC's VLAN id on the guest's host, and whether frames would pass."""
        (nic,) = (nic for nic in self.nics() if nic["MAC"].lower() == mac)
        tags = [tag for host, _, tag in self.pool.links(nic["network"]) if host == self.host]
        passes = nic["currently_attached"] and nic["locking_mode"] != "disabled"
        return (tags[0] if tags and tags[0] > 0 else None), passes

    def add_nic(self, vif):
        self.add_mac(vif.mac_address)

    @_atomic
    def add_mac(self, mac, vlan=None, device="eth1", *, network=None, other_config=None):
        """A NIC made by hand: on a VLAN that the pool has, or else on the management network."""
        if vlan:
            pif, *_ = self.xapi.where("PIF", device=device, VLAN=str(vlan))
            network = self.xapi.tables["PIF"][pif]["network"]
        record = {
            "VM": self.ref,
            "network": network or self.pool.management,
            "device": self.xapi.call("VM.get_allowed_VIF_devices", self.ref)[0],
            "MAC": mac,
            "MTU": "1500",
            "other_config": dict(other_config or {}),
            "qos_algorithm_type": "",
            "qos_algorithm_params": {},
        }
        nic = self.xapi.tables["VIF"][self.xapi.call("VIF.create", record)]
        nic["currently_attached"] = self.record["power_state"] != "Halted"
        return nic

    @_atomic
    def set_state(self, state):
        """Running, Halted, Paused or Suspended. Only a boot or a halt changes its NICs."""
        if "Halted" in (state, self.record.get("power_state")):
            for nic in self.nics():
                nic["currently_attached"] = state != "Halted"
        resident = state in ("Running", "Paused")
        self.record["power_state"] = state
        self.record["resident_on"] = self.pool.hosts[self.host] if resident else NULL

    @_atomic
    def move(self, host):
        """Migrate it. As in xapi, the host must reach each of its external networks."""
        for nic in self.nics():
            hosts = [link[0] for link in self.pool.links(nic["network"])]
            assert not hosts or host in hosts, f"VM_REQUIRES_NETWORK on {host}"
        self.host = host
        self.set_state(self.record["power_state"])

    @_atomic
    def destroy(self):
        for ref in self.xapi.where("VIF", VM=self.ref):
            del self.xapi.tables["VIF"][ref]
        del self.xapi.tables["VM"][self.ref]

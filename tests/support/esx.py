"""VMware's simulator, and a view of it that owes nothing to the driver."""

import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from pyVim.connect import SmartConnect
from pyVmomi import vim

from tests.support.waiting import wait_for

PROGRAM = Path(sys.prefix, "bin", "vcsim")
Card = vim.vm.device.VirtualEthernetCard
Distributed = vim.dvs.VmwareDistributedVirtualSwitch


def finish(task):
    info = wait_for(lambda: (info := task.info).state in ("success", "error") and info, "a task")
    if info.error:
        raise info.error
    return info.result


def self_signed():
    """A certificate for 127.0.0.1 and its key, as PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=vcsim"), timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, critical=False).sign(key, SHA256())
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return certificate.public_bytes(Encoding.PEM) + secret


class Vsphere:
    """A lone host (`esx`) or a vCenter (`vc`), on loopback.

    `hosts` are the lone host or a cluster of three, and both `guests` run on the first.
    Every host has `vSwitch0`, and under vCenter the distributed `DVS0` too.
    """

    def __init__(self, model="esx", switch="vSwitch0"):
        self.model = model
        self.switch = switch

    def __enter__(self):
        assert PROGRAM.exists(), f"{PROGRAM} is missing: run `make setup`"
        with ExitStack() as stack:
            self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="vcsim-"))
            stack.callback(self.stop)
            self.ca_certificate = Path(self._folder, "server.pem")
            self.ca_certificate.write_bytes(self_signed())
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, port=0):
        """After `stop`, it starts with its first inventory again."""
        self._process = subprocess.Popen(
            [PROGRAM, self.model, f"127.0.0.1:{port}", self.ca_certificate],
            stdout=subprocess.PIPE,
            text=True,
            env={"TMPDIR": self._folder},
        )
        self.url = self._process.stdout.readline().strip()
        assert self.url, "the simulator did not start"
        self.port = urlsplit(self.url).port
        self.service = SmartConnect(
            host="127.0.0.1", port=self.port, user="user", pwd="pass", disableSslCertValidation=True
        )
        self.content = self.service.RetrieveContent()
        if self.model == "esx":
            self.hosts, names = ["localhost.localdomain"], ["ha-host_VM0", "ha-host_VM1"]
        else:
            self.hosts = [f"DC0_C0_H{n}" for n in range(3)]
            names = ["DC0_C0_RP0_VM0", "DC0_C0_RP0_VM1"]
        self.guests = [Guest(self, self.find(vim.VirtualMachine, name), name) for name in names]
        if self.model == "vc":
            for guest in self.guests:
                guest.move(self.hosts[0])

    def stop(self):
        if process := getattr(self, "_process", None):
            with process:
                process.kill()

    @contextmanager
    def paused(self):
        """It keeps its connections, and says nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @property
    def settings(self):
        """The keywords for `load_driver`."""
        return {
            "url": self.url,
            "username": "user",
            "password": "pass",
            "ca_certificate": self.ca_certificate,
            "switches": {"physnet1": self.switch},
        }

    @property
    def config(self):
        """The same, as a section of a config file."""
        settings = {**self.settings, "switches": f"physnet1:{self.switch}"}
        return "[esx]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items())

    def all(self, kind):
        view = self.content.viewManager.CreateContainerView(self.content.rootFolder, [kind], True)
        found = list(view.view)
        view.Destroy()
        return found

    def find(self, kind, name):
        return next(item for item in self.all(kind) if item.name == name)

    def network_system(self, host):
        return self.find(vim.HostSystem, host).configManager.networkSystem

    def standard_groups(self, host):
        """(name, switch, VLAN) of each."""
        specs = [group.spec for group in self.network_system(host).networkInfo.portgroup]
        return [(spec.name, spec.vswitchName, spec.vlanId) for spec in specs]

    def distributed_groups(self):
        """(name, switch, VLAN) of each but the trunks, by key."""
        return {
            config.key: (config.name, switch.name, config.defaultPortConfig.vlan.vlanId)
            for switch in self.all(vim.DistributedVirtualSwitch)
            for group in switch.portgroup
            if isinstance((config := group.config).defaultPortConfig.vlan, Distributed.VlanIdSpec)
        }

    def groups(self, host=None):
        """(name, switch, VLAN) of each `quantum-` group that the host's guests could use."""
        found = [*self.standard_groups(host or self.hosts[0]), *self.distributed_groups().values()]
        return sorted(group for group in found if group[0].startswith("quantum-"))

    def add_standard_group(self, host, name, vlan, switch="vSwitch0"):
        self.network_system(host).AddPortGroup(
            vim.host.PortGroup.Specification(
                name=name, vlanId=vlan, vswitchName=switch, policy=vim.host.NetworkPolicy()
            )
        )

    def add_distributed_group(self, name, vlan):
        tag = Distributed.VlanIdSpec(vlanId=vlan, inherited=False)
        spec = vim.dvs.DistributedVirtualPortgroup.ConfigSpec(
            name=name,
            type="earlyBinding",
            defaultPortConfig=Distributed.VmwarePortConfigPolicy(vlan=tag),
        )
        finish(self.find(vim.DistributedVirtualSwitch, "DVS0").AddDVPortgroup_Task([spec]))

    def add_switch(self, host, name, mtu=1500):
        spec = vim.host.VirtualSwitch.Specification(numPorts=8, mtu=mtu)
        self.network_system(host).AddVirtualSwitch(name, spec)

    def sessions(self):
        """The key of every session but the rig's."""
        manager = self.content.sessionManager
        own = manager.currentSession.key
        return [session.key for session in manager.sessionList if session.key != own]

    def end_sessions(self):
        self.content.sessionManager.TerminateSession(self.sessions())


class Guest:
    def __init__(self, rig, vm, name):
        self.rig, self.vm, self.name = rig, vm, name

    @property
    def uuid(self):
        return self.vm.config.instanceUuid

    @property
    def host(self):
        return self.vm.runtime.host.name

    def cards(self):
        return [device for device in self.vm.config.hardware.device if isinstance(device, Card)]

    def card(self, mac):
        (card,) = (card for card in self.cards() if card.macAddress == mac)
        return card

    def macs(self):
        return [card.macAddress for card in self.cards()]

    def vlans(self):
        groups = [*self.rig.standard_groups(self.host), *self.rig.distributed_groups().values()]
        return [vlan for _, _, vlan in groups]

    def link(self, mac):
        """A NIC's VLAN, and whether it is connected. It fails if the NIC's group is missing."""
        card = self.card(mac)
        if isinstance(card.backing, Card.NetworkBackingInfo):
            vlans = {name: vlan for name, _, vlan in self.rig.standard_groups(self.host)}
            vlan = vlans[card.backing.deviceName]
        else:
            _, _, vlan = self.rig.distributed_groups()[card.backing.port.portgroupKey]
        return vlan or None, card.connectable.connected

    def add_nic(self, vif, group="VM Network"):
        """A NIC as an operator would make it. `vif` may be just a MAC."""
        keys = {name: key for key, (name, _, _) in self.rig.distributed_groups().items()}
        if group in keys:
            uuid = self.rig.find(vim.DistributedVirtualSwitch, "DVS0").uuid
            port = vim.dvs.PortConnection(switchUuid=uuid, portgroupKey=keys[group])
            backing = Card.DistributedVirtualPortBackingInfo(port=port)
        else:
            backing = Card.NetworkBackingInfo(deviceName=group)
        mac = getattr(vif, "mac_address", vif)
        card = vim.vm.device.VirtualE1000(
            key=-1, addressType="manual", macAddress=mac, backing=backing
        )
        self.change(vim.vm.device.VirtualDeviceSpec(operation="add", device=card))

    def remove_nic(self, mac):
        self.change(vim.vm.device.VirtualDeviceSpec(operation="remove", device=self.card(mac)))

    def change(self, change):
        finish(self.vm.ReconfigVM_Task(vim.vm.ConfigSpec(deviceChange=[change])))

    def move(self, host):
        spec = vim.vm.RelocateSpec(host=self.rig.find(vim.HostSystem, host))
        finish(self.vm.RelocateVM_Task(spec))

    def stop(self):
        finish(self.vm.PowerOffVM_Task())

    def start(self):
        finish(self.vm.PowerOnVM_Task())

"""A real libvirtd on a lab's host, and tiny QEMU guests under it. The fixtures are at the end."""

import re
import shlex
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest

from quantum.lab.places import Part
from quantum.lab.processes import PATIENCE, wait_until

_BUILD = Path(__file__).parents[2] / "scripts/tiny-guest.sh"
_IMAGE = Path(sys.prefix, "tiny-guest")  # Where scripts/setup.sh builds it.

_BOOT_SECONDS = 400  # It takes 3 s of CPU, but minutes inside a busy guest kernel.

_FILES = {
    "etc/libvirtd.conf": 'auth_unix_rw = "none"\nlog_outputs = "3:stderr"\n',
    "etc/qemu.conf": """
user = "root"
group = "root"
security_driver = "none"
dynamic_ownership = 0
remember_owner = 0
cgroup_controllers = []
namespaces = []
stdio_handler = "file"
""",
    # Debian's build looks these up before it reads qemu.conf.
    "passwd": "root:x:0:0::/root:/bin/sh\nlibvirt-qemu:x:64055:64055::/:/bin/false\n",
    "group": "root:x:0:\nlibvirt-qemu:x:64055:\nkvm:x:64056:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",  # Or it would ask DNS its name.
}

# It shares the host's network and /run. Its other files are in the host's folder, as on a disk.
_DAEMON = """
cd libvirt
mount -n --bind "$0" image
mount -n --bind etc /etc/libvirt
for file in passwd group nsswitch.conf; do mount -n --bind $file /etc/$file; done
for folder in lib log cache; do mount -n --bind $folder /var/$folder; done
exec libvirtd
"""

_ON_LEASE = """#!/bin/sh
[ "$1" = bound ] || exit 0
ip address replace $ip/$mask dev $interface
echo nameserver $dns >/etc/resolv.conf
echo leased $ip/$mask"""

_DOMAIN = """
<domain type='qemu'>
  <name>{name}</name>
  <uuid>{uuid}</uuid>
  <memory unit='MiB'>160</memory>
  <os>
    <type arch='x86_64' machine='pc'>hvm</type>
    <kernel>{image}/kernel</kernel>
    <initrd>{image}/initrd</initrd>
    <cmdline>console=ttyS0 loglevel=1 cryptomgr.notests no_timer_check mitigations=off</cmdline>
  </os>
  <features><acpi/></features>
  <devices>
    <controller type='usb' model='none'/>
    <memballoon model='none'/>
    <serial type='unix'>
      <source mode='bind' path='{console}'/>
      <log file='{log}' append='off'/>
    </serial>
    {interfaces}
  </devices>
</domain>
"""


class Libvirtd:
    """A context manager. Whatever runs in `host`, a lab's host or any place, finds it at
    qemu:///system. It takes its guests with it."""

    def __init__(self, host):
        self.host = host
        self.folder = host.folder / "libvirt"
        self.inside = host.inside / "libvirt"
        command = ["unshare", "--mount", "sh", "-ec", _DAEMON, str(_IMAGE)]
        self.daemon = Part(host, "libvirtd", command)

    def __enter__(self):
        subprocess.run([_BUILD, _IMAGE], check=True)
        for name in ("etc", "image", "lib", "log", "cache"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        for name, text in _FILES.items():
            (self.folder / name).write_text(text)
        self.start()
        return self

    def __exit__(self, *error):
        if self.host.running:
            try:
                self.clear()
            finally:
                self.daemon.stop()

    def start(self):
        """Start it unless it runs: after `daemon.stop()`, or the host's reboot."""
        self.daemon.start()
        assert wait_until(self._answers), "libvirtd does not answer"

    def _answers(self):
        assert self.daemon.running, self.daemon.log.read_text()
        return self._virsh("list", check=False).returncode == 0

    def virsh(self, *words, input=""):
        return self._virsh(*words, input=input).stdout.strip()

    def _virsh(self, *words, **options):
        return self.host.run("virsh", "--quiet", "--connect", "qemu:///system", *words, **options)

    def define(self, name, *interfaces):
        """A persistent guest, not yet started. Each interface is an `<interface>` element's XML."""
        guest = Domain(self, name, str(uuid.uuid4()))
        self.virsh("define", "/dev/stdin", input=guest.xml(*interfaces))
        return guest

    def create(self, name, *interfaces, paused=False):
        """A transient guest, which is booting unless it is paused."""
        guest = Domain(self, name, str(uuid.uuid4()))
        options = ["--paused"] if paused else []
        self.virsh("create", "/dev/stdin", *options, input=guest.xml(*interfaces))
        return guest

    def clear(self, keep=()):
        """Remove every guest but those in `keep`."""
        self.start()
        kept = {guest.uuid for guest in keep}
        for guest in set(self.virsh("list", "--uuid").split()) - kept:
            self.virsh("destroy", guest)
        for guest in set(self.virsh("list", "--all", "--uuid").split()) - kept:
            self.virsh("undefine", "--managed-save", guest)


class Domain:
    """A tiny guest. All that it knows of libvirt's state, it reads with `virsh`."""

    def __init__(self, libvirtd, name, uuid):
        self.libvirtd = libvirtd
        self.name = name
        self.uuid = uuid
        self._console = f"/run/libvirt/{uuid}.console"
        self._log = libvirtd.host.folder / f"console-{uuid[:8]}.log"

    def xml(self, *interfaces):
        return _DOMAIN.format(
            name=escape(self.name),
            uuid=self.uuid,
            image=self.libvirtd.inside / "image",
            console=self._console,
            log=self.libvirtd.host.inside / self._log.name,
            interfaces="".join(interfaces),
        )

    def virsh(self, command, *words, input=""):
        return self.libvirtd.virsh(command, self.uuid, *words, input=input)

    def start(self):
        """Power it on. `run` waits for the boot."""
        self.virsh("start")
        return self

    def stop(self):
        """Cut its power."""
        self.virsh("destroy")

    def interfaces(self, *, inactive=False):
        """Its `<interface>` elements: now, or at its next start."""
        xml = self.virsh("dumpxml", *(["--inactive"] if inactive else []))
        return ElementTree.fromstring(xml).findall("devices/interface")

    def macs(self, *, inactive=False):
        return [nic.find("mac").get("address") for nic in self.interfaces(inactive=inactive)]

    def run(self, command, check=True):
        """Run one line of shell in the guest. Its `stdout` has the errors too."""
        booted = wait_until(lambda: b"GUEST READY" in self._log.read_bytes(), _BOOT_SECONDS)
        assert booted, f"{self.name} did not boot: {self._log.read_text(errors='replace')}"
        mark = uuid.uuid4().hex[:8]
        line = f"echo; echo {mark}; sh -c {shlex.quote(command)} </dev/null; echo {mark} $?\n"
        pattern = re.compile(rf"^{mark}\n(.*){mark} (\d+)\n", re.DOTALL | re.MULTILINE)
        with socket.socket(socket.AF_UNIX) as console:
            console.settimeout(PATIENCE)
            self.libvirtd.host.call(console.connect, self._console)
            console.sendall(line.encode())
            heard = ""
            while not (match := pattern.search(heard)):
                data = console.recv(4096)
                assert data, f"{self.name} stopped during `{command}`: {heard}"
                heard += data.decode(errors="replace").replace("\r", "")
        output, status = match[1], int(match[2])
        assert not (check and status), f"`{command}` failed in {self.name}: {output}"
        return subprocess.CompletedProcess(command, status, output)

    def nics(self):
        """The name of each NIC that the guest's own kernel sees, by MAC."""
        links = self.run("ip -o link").stdout
        return {mac: name for name, mac in re.findall(r"(eth\d+):.*link/ether (\S+)", links)}

    def configure(self, mac, *addresses):
        """Wait for the NIC, raise it, and give it addresses like 10.0.0.5/24. Returns its name."""
        nics = {}
        assert wait_until(lambda: nics.update(self.nics()) or mac in nics), f"no NIC has {mac}"
        name = nics[mac]
        steps = [f"ip address add {address} dev {name}" for address in addresses]
        self.run(" && ".join([f"ip link set {name} up", *steps]))
        return name

    def lease(self, name):
        """Ask DHCP for a NIC's address and name server, and take them. Like 10.0.0.5/24."""
        self.run(f"mkdir -p /etc; echo {shlex.quote(_ON_LEASE)} >/tmp/event; chmod +x /tmp/event")
        said = self.run(f"udhcpc -f -q -n -t 60 -T 1 -s /tmp/event -i {name}").stdout
        return re.search(r"^leased (\S+)", said, re.MULTILINE)[1]

    def ping(self, address, seconds=10, size=56):
        """True at the first reply."""
        attempt = f"ping -c1 -W1 -s{size} {address} && exit"
        loop = f"for n in $(seq {seconds}); do {attempt}; done; exit 1"
        return self.run(loop, check=False).returncode == 0


@pytest.fixture
def libvirtd_on():
    """`libvirtd_on(host)` starts one for this test. Name this fixture after `lab`."""
    with ExitStack() as stack:
        yield lambda host: stack.enter_context(Libvirtd(host))

"""The server and the agent work with no more rights than their systemd units give them.

No systemd runs here: `setpriv` takes the rights away, in a lab's namespaces.
"""

import os
import pwd
import re
import socket
import stat
import sys
from pathlib import Path

import pytest

from quantum.lab import linux
from quantum.lab.probes import ping
from tests.lab.test_metadata import identity
from tests.support.labs import PATIENCE
from tests.support.waiting import wait_for

CHECKOUT = Path(__file__).parents[2]
NOBODY = pwd.getpwnam("nobody")
MS_RDONLY, MS_REMOUNT = 1, 32


def setting(program, key):
    unit = (CHECKOUT / f"etc/quantum-{program}.service").read_text()
    return " ".join(re.findall(rf"(?m)^{key}=(.*)", unit)).split()


def confined(part, *more):
    """Have a part start with its unit's capabilities. Gives how many those are."""
    names = setting(part.name, "CapabilityBoundingSet")
    kept = "".join(f",+{name.removeprefix('CAP_').lower()}" for name in names)
    part.command[:0] = ["setpriv", "--no-new-privs", f"--bounding-set=-all{kept}", *more]
    return len(names)


def rights(part):
    status = dict(re.findall(r"(\w+):\s*(\w+)", (part.proc / "status").read_text()))
    return int(status["Uid"]), int(status["CapPrm"], 16).bit_count()


def open_the_code_and_close_the_disk():
    """In this place's own mounts. The code may lie in a folder that only root can enter."""
    for path in (Path(name).resolve() for name in (sys.base_prefix, sys.prefix, CHECKOUT)):
        for folder in (*reversed(path.parents), path):
            if not folder.stat().st_mode & stat.S_IXOTH:
                inside = (sub for sub in folder.iterdir() if sub.is_dir() and not sub.is_symlink())
                held = {sub: os.open(sub, os.O_PATH) for sub in inside}
                linux.mount("tmpfs", str(folder), "tmpfs", options="mode=755")
                for sub, descriptor in held.items():
                    sub.mkdir()
                    os.fchdir(descriptor)
                    linux.mount(".", str(sub), flags=linux.MS_BIND | linux.MS_REC)
                    os.close(descriptor)
    linux.mount("none", "/", flags=linux.MS_BIND | MS_REMOUNT | MS_RDONLY)


def daemons(host):
    """The id and the name of each that the agent has left behind, without their children."""
    listed = host.run("sh", "-c", "cat /proc/[0-9]*/stat", check=False).stdout
    return set(re.findall(r"(?m)^(\d+) \((dnsmasq|keepalived)\) [^Z] 1 ", listed))


@pytest.mark.wire
def test_a_cloud_works_with_only_the_units_rights_and_its_daemons_outlive_the_agent(new_lab):
    lab = new_lab(hosts=1, network_hosts=["host1"])
    (host,), server = lab.hosts, lab.server
    host.agent.stop()
    server.daemon.stop()

    for path in (server.folder, *server.folder.rglob("*")):
        os.chown(path, NOBODY.pw_uid, NOBODY.pw_gid)
    server.folder.parent.chmod(0o755)
    server.call(open_the_code_and_close_the_disk)
    user = [f"--reuid={NOBODY.pw_uid}", f"--regid={NOBODY.pw_gid}", "--clear-groups", "--reset-env"]
    confined(server.daemon, *user)
    server.daemon.start()
    assert rights(server.daemon) == (NOBODY.pw_uid, 0)

    with host.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0notify")
        systemd.settimeout(PATIENCE)
        count = confined(host.agent, "env", "NOTIFY_SOCKET=@notify")
        host.agent.start()
        assert systemd.recv(64) == b"READY=1"
    assert rights(host.agent) == (0, count)

    network = lab.network("10.0.0.0/24")
    router = lab.router(network, ha=True)
    guest = lab.guest(network, host)  # It waits for its lease.
    floating = lab.floating_ip(guest)
    assert ping(lab.outside, floating)
    assert identity(guest) == guest.name

    # All that systemd does at a restart, with this mode, is to signal the agent itself.
    assert setting("agent", "KillMode") == ["process"]
    host.agent.stop()
    before = daemons(host)
    assert {name for _, name in before} == {"dnsmasq", "keepalived"}
    assert ping(lab.outside, floating)
    host.agent.start()
    assert identity(guest) == guest.name
    assert ping(lab.guest(network, host), guest.address)
    assert before <= daemons(host)

    for each in lab.guests:
        each.remove()
    lab.api.delete("floatingip", lab.api.list("floatingip")[0]["id"])
    path = f"/routers/{router['id']}/remove_router_interface"
    lab.api.request("PUT", path, {"subnet_id": network["subnets"][0]}, reply=dict)
    lab.api.delete("router", router["id"])
    lab.api.delete("network", network["id"])
    wait_for(
        lambda: not daemons(host) and not host.run("ls", "/run/netns").stdout,
        "the agent to end its daemons, and remove its namespaces",
        PATIENCE,
    )


def test_the_agents_unit_gives_it_no_mounts_of_its_own():
    """Its namespaces' names would go with them, at each restart."""
    unit = (CHECKOUT / "etc/quantum-agent.service").read_text()
    mounting = r"(?m)^(Protect|Private|Bind|Mount|Root|RuntimeDirectory|DynamicUser|\w+Paths)"
    assert not re.findall(mounting, unit)

"""What must hold once the faults are mended. Each check gives a list of complaints."""

import re
import time
from collections import Counter
from functools import partial

from quantum.lab.probes import arp_replies
from quantum.model.hoststate import HostState, HostUpdate
from tests.lab.gateways import instance_id
from tests.soak import paths
from tests.soak.belongings import belongings
from tests.soak.owners import saved_state

PATIENCE = 240
"""It takes a few seconds, or a minute if a neighbour's cache or a TCP timer must run out."""


def eventually(check, seconds=PATIENCE):
    """Wait for it to have no complaint."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while complaints := check():
        assert time.monotonic() < deadline, "\n".join([f"After {seconds} s:", *complaints])
        time.sleep(pause := min(pause * 1.5, 2))


def all_works(lab, world):
    """Returns how many paths are allowed, and how many forbidden."""
    eventually(partial(out_of_step, lab))
    eventually(partial(unwell, lab, world))
    for instance in world.instances:
        eventually(partial(unserved, instance.guest))
    expected = paths.expected(world, lab.outside)
    try:
        eventually(partial(paths.wrong, expected, 10))
    except AssertionError:
        _show_caches(lab, world)
        raise
    for floating in filter(None, (instance.floating for instance in world.instances)):
        eventually(partial(contested, lab.outside, floating["floating_ip_address"]))
    return Counter(expected.values())


def _show_caches(lab, world):
    """They go with the lab, and a wrong path may not come again."""
    for guest in (instance.guest for instance in world.instances):
        print(guest, guest.mac, *guest.addresses, guest.run("ip", "neighbour").stdout, sep="\n")
    for host in lab.hosts:
        ovs = ["ovs-appctl", "dpctl/dump-flows", "--names"]
        print(host, host.run(*(ovs if lab.switch == "ovs" else ["bridge", "fdb"])).stdout, sep="\n")


def out_of_step(lab):
    """A host that has followed the changes must know what a new one would be told."""
    complaints = []
    for host in lab.hosts:
        update = lab.api.request("GET", f"/hosts/{host}/state", reply=HostUpdate)
        saved, wanted = saved_state(host), HostState().updated(update)
        for part in ("networks", "ports", "peers", "routers", "groups", "members"):
            has, should = dict(getattr(saved, part)), dict(getattr(wanted, part))
            complaints += (
                f"{host} has {has.get(key)}, and should have {should.get(key)}"
                for key in {*has, *should}
                if has.get(key) != should.get(key)
            )
        complaints += (f"{host} has not confirmed {each}" for each in wanted.releases)
    return complaints


def unwell(lab, world):
    wanted = {
        "port": {each.guest.port_id for each in world.instances},
        "floatingip": {each.floating["id"] for each in world.instances if each.floating},
        "router": {each.network.router.id for each in world.instances if each.network.router},
    }
    complaints = []
    for kind, ids in wanted.items():
        found = {each["id"]: each for each in lab.api.list(kind)}
        complaints += (
            f"The {kind} {id} is {found[id]['status']}: {found[id]['status_reason']}"
            for id in ids
            if found[id]["status"] != "ACTIVE"
        )
    for agent in lab.api.list("agent"):
        complaints += (f"{agent['host']}: {each}" for each in agent["configurations"]["problems"])
    return complaints


def unserved(guest):
    """By DHCP, router advertisements and the metadata service."""
    guest.eth0.ask()  # A client that has only just started dies of the signal to renew.
    if not guest.eth0.renew(seconds=5):
        return [f"{guest} gets no lease"]
    guest.eth0.wait(PATIENCE)
    try:
        id = instance_id(guest)
    except (OSError, AssertionError) as error:
        return [f"{guest} gets no metadata: {error}"]
    assert id == guest.port_id, f"{guest} was given the metadata of {id}"
    return []


def contested(outside, address):
    macs = arp_replies(outside, address, outside.address)
    return [] if len(macs) == 1 else [f"ARP for {address} is answered by {macs}"]


def first_belongings(host, switch):
    """What it has while its agent runs no command."""
    looks = [[]]

    def unsettled():
        looks.append(belongings(host, switch))
        running = [line for line in looks[-1] if line.startswith("process ")]
        # Two hold its namespaces, and one waits for Open vSwitch's next flows.
        idle = len(running) == len(host.parts) + 2 + (switch == "ovs")
        return [] if idle and looks[-1] == looks[-2] else [f"{host} is still busy", *running]

    eventually(unsettled)
    return looks[-1]


def changed(host, switch, first):
    then, now = Counter(first), Counter(belongings(host, switch))
    return [
        *(f"{host} has gained the {line}" for line in now - then),
        *(f"{host} has lost the {line}" for line in then - now),
    ]


def left_over(lab, world):
    """In the API, which should have nothing but `public` and the default groups."""
    kept = {world.public["id"], *world.public["subnets"]}
    return [
        f"The {kind} {each} is left"
        for kind in ("network", "subnet", "port", "router", "floatingip")
        for each in lab.api.list(kind)
        if each["id"] not in kept
    ]


def crashes(lab):
    logs = [machine.daemon.log for machine in (lab.server, *lab.hosts)]
    return [
        f"{log.parent.name} logged: {trace}"
        for log in logs
        for trace in re.findall(r"Traceback .*\n(?: .*\n)*.*", log.read_text())
    ]

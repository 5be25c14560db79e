"""Each of the soak's checks cries when it is given cause."""

import re
from contextlib import ExitStack, closing
from signal import SIGSTOP
from unittest.mock import Mock

from tests.soak import checks, owners, paths
from tests.soak.paths import Path
from tests.soak.watcher import Watcher
from tests.support.waiting import wait_for


def test_a_cable_between_two_projects_is_noticed(lab):
    host = lab.hosts[0]
    red, blue = (lab.network("10.0.0.0/24", subnet={"enable_dhcp": False}) for _ in range(2))
    sender, peer, stranger = (lab.guest(network, host) for network in (red, red, blue))
    with closing(Watcher()) as watcher, ExitStack() as undo:
        for guest, project in ((sender, "red"), (peer, "red"), (stranger, "blue")):
            watcher.add(guest, project)
        wait_for(lambda: watcher.turn() or watcher.heard, "a packet", checks.PATIENCE)
        assert not watcher.turn()

        hook = f'type filter hook ingress device "{sender.device}" priority 0'
        cable = f'table netdev cable {{ chain c {{ {hook}; dup to "{stranger.device}"; }}; }}'
        host.run("nft", cable)
        undo.callback(host.run, "nft", "delete table netdev cable")
        cry = f"{stranger} heard a packet of {sender}'s"
        wait_for(lambda: cry in watcher.turn(), "the watcher to cry", checks.PATIENCE)

    near, far = (Path(sender, target, target.address, 7001) for target in (peer, stranger))
    assert paths.wrong({near: True, far: False}, checks.PATIENCE) == []
    assert paths.wrong({far: True}, 0.3) == [f"{far} is shut"]
    assert wait_for(lambda: paths.wrong({near: False}, 0), "a leak") == [f"{near} is open"]


def test_two_owners_are_noticed(lab):
    host = lab.hosts[0]
    network = lab.network("10.0.0.0/24")
    port = lab.port(network, host)
    wait_for(lambda: port["id"] in owners.saved_state(host).ports, "the host to hear")
    assert owners.look(lab.api, lab.hosts) == []

    def disputes(**lists):
        """A sound server never gives such lists."""
        api = Mock(list=lambda kind: lists.get(kind, []))
        return owners.look(api, lab.hosts)

    heir = network | {"id": "heir"}
    (dispute,) = disputes(network=[heir])
    assert str(network["provider:segmentation_id"]) in dispute
    assert network["id"] in dispute
    (dispute,) = disputes(port=[port, port | {"id": "twin", "mac_address": "02:00:00:00:00:01"}])
    assert port["fixed_ips"][0]["ip_address"] in dispute
    assert disputes(floatingip=[{"id": id, "floating_ip_address": "203.0.113.9"} for id in "ab"])


def test_whatever_is_left_on_a_host_is_noticed(new_lab):
    lab = new_lab(hosts=1)
    (host,) = lab.hosts
    first = checks.first_belongings(host, lab.switch)
    checks.eventually(lambda: checks.changed(host, lab.switch, first))

    host.agent.signal(SIGSTOP)
    host.ip(
        "link add litter type bridge",
        "address add 192.0.2.7/32 dev lo label lo:litter",
        "route add blackhole 192.0.2.8",
        "rule add from 192.0.2.9 prohibit",
        "netns add litter",
    )
    host.run("nft", "add table ip litter")
    host.popen("sleep", "3000")
    (host.state_dir / "litter").touch()
    litter = [
        *("link litter", "address .*litter", "route blackhole", "policy .*prohibit"),
        *(
            "file /run/netns/litter",
            "rule table ip litter",
            "process sleep 3",
            "file .*state/litter",
        ),
    ]
    if lab.switch == "ovs":
        host.run("ovs-ofctl", "add-flow", "br-int", "table=200,actions=drop")
        litter.append("flow .*table=200")

    def overlooked():
        found = "\n".join(checks.changed(host, lab.switch, first))
        return [each for each in litter if not re.search(f"gained the {each}", found)]

    checks.eventually(overlooked)

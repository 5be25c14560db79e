"""Moving a running guest between a lab's hosts."""

import pytest

from quantum.errors import PortTimedOut
from quantum.lab.probes import ping
from tests.lab.users import User
from tests.support.labs import PATIENCE

pytestmark = pytest.mark.wire


def bound_to(lab, guest):
    found = lab.api.request("GET", f"/ports/{guest.port_id}/bindings", reply=dict)["bindings"]
    return [(binding["host"], binding["status"]) for binding in found]


def test_a_moved_guest_keeps_its_connection_mac_and_address(lab, lab_options):
    source, target = lab.hosts
    red, user = lab.network("10.0.0.0/24"), User(lab.folder, lab_options)
    web, *peers = lab.guest(red, source, "web"), lab.guest(red, source), lab.guest(red, target)
    with web.socket() as listener, peers[0].socket() as client:
        listener.bind((web.address, 0))
        listener.listen()
        client.settimeout(PATIENCE)
        client.connect(listener.getsockname())
        with listener.accept()[0] as server:
            server.settimeout(PATIENCE)
            for old, new in ((source, target), (target, source), (source, target)):
                user.run("move", "web", "--host", new.name)
                for sender, receiver in ((client, server), (server, client)):
                    sender.sendall(b"!")
                    assert receiver.recv(1) == b"!"
                assert all(ping(peer, web.address) for peer in peers)
                assert bound_to(lab, web) == [(new.name, "ACTIVE")]
                assert web.device not in old.run("ip", "link").stdout
    assert web.mac in web.run("ip", "link", "show", "eth0").stdout
    assert "already" in user.refused("move", "web", "--host", target.name)

    moved = lab.place("web")
    moved.stop()
    assert web.device not in target.run("ip", "link").stdout
    moved.start()
    assert ping(lab.place("web"), peers[0].address)


def test_a_failed_move_leaves_the_guest_where_it_was(lab):
    source, target = lab.hosts
    red = lab.network("10.0.0.0/24")
    web, peer = lab.guest(red, source), lab.guest(red, target)
    target.agent.stop()
    with pytest.raises(PortTimedOut):
        web.move(target, seconds=0.1)
    assert bound_to(lab, web) == [(source.name, "ACTIVE")]
    assert ping(peer, web.address)

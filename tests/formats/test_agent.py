"""What a released agent stored opens whole."""

import json
import shutil
from contextlib import ExitStack

import msgspec
import pytest

from quantum.lab import linux
from quantum.lab.places import Place
from quantum.lab.probes import ping
from quantum.model import HostBridge
from quantum.model.hoststate import HostUpdate
from quantum.model.resources import tap_name
from quantum_agents.remote.cables import Cables
from quantum_agents.store import Store
from quantum_agents.takeover import keeper, watchdog
from tests.formats import frozen
from tests.support import dhcp
from tests.support.waiting import wait_for

pytestmark = pytest.mark.parametrize("format", frozen.FORMATS, ids=lambda path: path.name)


def plain(record):
    return json.loads(msgspec.json.encode(record))


def test_every_field_of_every_file_is_understood(format, tmp_path):
    own, remote = (frozen.thaw_folder(format / n, tmp_path / n) for n in ("agent", "remote-agent"))
    for folder, switch in [(own, "ovs br-int"), (remote / "host-host1", "")]:
        store = Store(folder, "host1", switch)
        assert store.open().networks, store.problem
        snapshot, *updates = map(json.loads, store.path.read_text().splitlines())
        for update in (snapshot["state"], *updates):
            again = msgspec.json.decode(json.dumps(update), type=HostUpdate)
            assert frozen.lost(update, plain(again)) == []

    (cables := Cables(remote)).open()
    assert plain(cables.pulled) == frozen.recorded(remote, "pulled.json")
    takeover, bridge = own / "takeover", HostBridge(name="br100", interface="eth0")
    record = keeper.Keeper(takeover, bool)._read(bridge)
    assert frozen.lost(frozen.recorded(takeover, "br100.record"), plain(record)) == []
    pending, journal = frozen.recorded(takeover, "pending.json"), watchdog._claim(takeover)
    assert frozen.lost(pending, plain(journal)) == []
    assert "198.18.0.1/24" in map(str, journal.holdings.addresses)


def test_a_host_boots_from_it_with_no_server(format, lab):
    host, recorded = lab.hosts[0], frozen.recorded(format, "guests.json")

    def boot(name, port_id, mac, address):
        (guest := Place(lab.folder / "places" / f"frozen-{name}", host)).open()
        undo.callback(shutil.rmtree, guest.folder)
        undo.callback(guest.close)
        tap = tap_name(port_id)
        host.ip(
            f"link add {tap} type veth peer name eth0 address {mac} netns {guest.holder.pid}",
            f"link set {tap} up",
        )
        guest.call(linux.finish_checksums, "eth0")
        guest.ip("link set eth0 up")
        offers = wait_for(lambda: dhcp.ask(guest, mac, seconds=1), f"an offer to {name}", 120)
        assert offers[0].address == address
        guest.ip(f"address add {address}/24 dev eth0", "route add default via 10.0.0.1")
        guest.address = address
        return guest

    with ExitStack() as undo:
        lab.server.daemon.stop()
        lab.outside.start()
        host.stop()
        aside = host.state_dir.rename(host.folder / "aside")
        undo.callback(aside.rename, host.state_dir)
        undo.callback(shutil.rmtree, host.state_dir)
        undo.callback(host.stop)
        frozen.thaw_folder(format / "agent", host.state_dir)
        host.start()
        web, db, closed, stranger = (boot(name, **nic) for name, nic in recorded["guests"].items())
        assert ping(web, db.address)
        assert ping(lab.outside, recorded["floating"])
        assert all(ping(guest, lab.outside.address) for guest in (db, closed, stranger))
        assert not ping(web, closed.address, seconds=1)
        assert not ping(stranger, db.address, seconds=1)

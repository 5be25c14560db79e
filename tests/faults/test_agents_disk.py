"""An agent whose disk is full, or whose files are damaged."""

import shutil
import signal
from contextlib import ExitStack

from quantum.lab.probes import ping
from tests.agent.devices import configurations, wait_for_problem
from tests.support.disks import full
from tests.support.waiting import wait_for


def test_guests_and_routers_go_on_and_new_ones_start(lab):
    host, network = lab.hosts[0], lab.network("10.0.0.0/24")
    near, far = (lab.guest(network, each) for each in lab.hosts)
    inside = host.inside / "state"
    disk = host.holder.proc / "root" / inside.relative_to("/")
    with ExitStack() as undo:
        host.agent.stop()
        host.run("mount", "-n", "-t", "tmpfs", "-o", "size=1m,mode=700", "tmpfs", inside)
        undo.callback(shutil.rmtree, host.state_dir)  # What it has under the mount grows stale.
        undo.callback(host.run, "umount", "-n", "--lazy", inside)
        undo.callback(host.agent.stop)
        with full(disk):
            host.agent.start()
            wait_for_problem(lab, host, "No space left on device")
            wait_for_problem(lab, host, "Free some space")
            lab.router(network)
            new = lab.guest(network, host)
            assert all(ping(near, each.address) for each in (far, new, lab.outside))
        wait_for(lambda: not configurations(lab, host)["problems"], "the problem to end")
        assert new.port_id in (disk / "state.jsonl").read_text()

        lab.server.daemon.stop()
        host.agent.stop(signal.SIGKILL)
        for path in filter(lambda path: path.is_file(), disk.rglob("*")):
            path.write_bytes(b'{"host": "\xff')
        logged = host.agent.log.stat().st_size
        host.agent.start()
        assert b"state.jsonl cannot be read" in host.agent.log.read_bytes()[logged:]
        assert all(ping(near, each.address) for each in (far, new, lab.outside))
        assert new.eth0.renew(seconds=60)
        lab.server.daemon.start()
        saved = disk / "state.jsonl"
        wait_for(lambda: new.port_id.encode() in saved.read_bytes(), "the state to be saved again")

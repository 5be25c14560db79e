"""What goes wrong. A fault lasts for a few steps, so that others, and users' calls, overlap it."""

import os
import threading
from contextlib import suppress
from signal import SIGCONT, SIGKILL, SIGSTOP

from quantum.lab import linux
from quantum.lab.places import Part
from tests.soak.belongings import processes
from tests.soak.checks import PATIENCE
from tests.support.waiting import wait_for

_MOST_STEPS = 6
_CALL_SECONDS = 0.02  # About as long as a write takes, so the server may die at any point of one.


class Faults:
    def __init__(self, lab, world, random, watcher, tell):
        self._lab, self._world, self._random = lab, world, random
        self._watcher, self._tell = watcher, tell
        self._step = 0
        self._lasting = []
        """For each fault: its last step, its host, what is said of its end, and how to end it."""
        self._assassin = None

    def next_step(self):
        self._step += 1
        self._end([fault for fault in self._lasting if fault[0] < self._step])

    def mend(self, host=None):
        """End one host's faults, or all, and start the server."""
        self._end([fault for fault in self._lasting if host in (None, fault[1])])
        self.revive_server()

    def kill_server(self):
        """It stays dead until somebody calls it."""
        self.revive_server()
        self._tell("kill the server, in the middle of whatever comes next")
        delay = self._random.uniform(0, _CALL_SECONDS)
        self._assassin = threading.Timer(delay, self._lab.server.daemon.signal, [SIGKILL])
        self._assassin.start()

    def revive_server(self):
        """Whether the soak had killed it."""
        assassin, self._assassin = self._assassin, None
        if assassin:
            assassin.join()
            self._lab.server.daemon.restart(SIGKILL)
        return bool(assassin)

    def kill_agent(self, host=None):
        self.kill_part("agent", host)

    def kill_part(self, name, host=None):
        host = host or self._some_host()
        part = host.part(name)
        self._tell(f"kill {part}")
        part.stop(SIGKILL)
        if (
            part is host.agent
        ):  # It would not be ready before its switch, so nothing waits for that.
            starts = [Part(host, name, part.command).start]
        else:  # ovs-vswitchd needs ovsdb-server.
            starts = [each.start for each in host.parts[: host.parts.index(part) + 1]]
        self._last(host, f"start {part}", *starts)

    def freeze_agent(self):
        host = self._some_host()
        self._tell(f"freeze {host.agent}")
        host.agent.signal(SIGSTOP)
        self._last(host, f"thaw {host.agent}", lambda: host.agent.signal(SIGCONT))

    def kill_daemon(self, program):
        """One of those that agents start. The world must call for one."""

        def running():
            return [
                (host, folder)
                for host in self._lab.hosts
                for folder, command in processes(host)
                if command.split()[0].endswith(program)
            ]

        host, folder = self._some_of(running, program)
        self._tell(f"kill a {program} of {host}")
        with suppress(FileNotFoundError, ProcessLookupError):  # Its agent has just ended it.
            process = os.open(folder, os.O_RDONLY)
            try:
                linux.send_signal(process, SIGKILL)
            finally:
                os.close(process)

    def cut(self, switch):
        host = self._some_host()
        self._tell(f"cut {host} off {switch}")
        switch.ip(f"link set {host} down")
        self._last(host, f"cable {host} to {switch}", lambda: switch.ip(f"link set {host} up"))

    def flush_rules(self):
        host = self._some_host()
        self._tell(f"flush the nftables rules of {host}")
        host.run("nft", "flush", "ruleset")

    def flush_flows(self):
        host = self._some_host()
        self._tell(f"delete the flows of {host}")
        # ovs-vswitchd may be away or starting, and while its database is, it answers nobody.
        host.run("ovs-ofctl", "--timeout=5", "del-flows", "br-int", check=False)

    def flush_namespace(self):
        def spaces():
            return [
                (host, path.name)
                for host in self._lab.hosts
                for path in sorted(host.holder.proc.glob("root/run/netns/quantum-*"))
            ]

        host, name = self._some_of(spaces, "namespace")
        self._tell(f"flush the nftables rules in {name} of {host}")
        # Its agent may have just removed it.
        host.run("ip", "netns", "exec", name, "nft", "flush", "ruleset", check=False)

    def reboot(self):
        host, world = self._some_host(), self._world
        self._tell(f"cut the power of {host}, and start it and its guests again")
        self._lasting = [fault for fault in self._lasting if fault[1] != host]
        host.stop()
        lost = [
            each
            for each in (*world.instances, *world.orphans)
            if each.guest.host == host or not each.guest.running
        ]
        for each in lost:
            self._watcher.remove(each.guest)
            each.guest.stop()
        host.start()
        for each in lost:
            each.guest.start(wait=False)
            self._watcher.add(each.guest, each.project)

    def _last(self, host, words, *mends):
        self._lasting.append((self._step + self._random.randrange(_MOST_STEPS), host, words, mends))

    def _end(self, faults):
        for fault in faults:
            self._lasting.remove(fault)
            self._tell(fault[2])
            for mend in fault[3]:
                mend()

    def _some_host(self):
        return self._random.choice(self._lab.hosts)

    def _some_of(self, find, noun):
        """How many there are depends on timing, which must not change the later steps."""
        share = self._random.random()
        if not (found := find()):
            self.mend()
            found = wait_for(find, f"a {noun} to harm", PATIENCE)
        return found[int(share * len(found))]

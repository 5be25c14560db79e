"""Knowing a daemon again, and never mistaking another process for it."""

import subprocess
from signal import SIGKILL, SIGTERM

import pytest

from quantum_agents.daemons import Daemon
from tests.support.waiting import wait_for


@pytest.fixture
def spawn():
    children = []

    def start(*command):
        children.append(subprocess.Popen(command, stdin=subprocess.PIPE))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.communicate()


def test_a_process_that_only_has_the_id_is_never_signalled(tmp_path, spawn):
    daemon = Daemon("sh", tmp_path / "pid")
    strangers = [spawn("sh", "-c", "read line"), spawn("cat", "-", daemon.pid_file)]
    for text in ["", "junk", "0", "-1", "9" * 30, *(f"{each.pid}\n" for each in strangers)]:
        daemon.pid_file.write_text(text)
        assert not daemon.running
        assert not daemon.signal(SIGTERM)
        daemon.stop()
    assert [each.poll() for each in strangers] == [None, None]


def test_a_zombie_is_dead_and_a_daemon_with_no_pid_file_is_still_stopped(tmp_path, spawn):
    daemon = Daemon("sh", tmp_path / "pid")
    command = ("sh", "-c", 'trap "" TERM; echo $$ >"$0"; read line', daemon.pid_file)
    first = spawn(*command)
    wait_for(lambda: daemon.pid == first.pid)
    assert daemon.signal(SIGKILL)
    wait_for(lambda: not daemon.running, "it to count as dead, though nobody has waited for it")

    second = spawn(*command)
    wait_for(lambda: daemon.pid == second.pid)
    daemon.pid_file.write_text("")
    Daemon("sh", daemon.pid_file).stop()
    assert second.poll() == -SIGKILL

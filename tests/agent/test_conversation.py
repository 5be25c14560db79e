"""The agent's side of its protocol, a step at a time, against a real server."""

import re
import subprocess

import pytest

from quantum.model import Host
from quantum.model.hoststate import Outcome, PortReport, Report
from quantum_agents.server import Reporter, Watcher
from quantum_agents.store import Store
from tests.agent.test_orders import order
from tests.support.servers import Cloud


@pytest.fixture
def cloud(tmp_path):
    with Cloud(tmp_path / "server") as cloud:
        yield cloud


class Agent:
    def __init__(self, cloud, folder):
        host, store = Host(name="h", hypervisor="a", switch="b", vif_type="tap"), Store(folder, "h")
        self.updates = []
        self._cloud = cloud
        self._reporter = Reporter(cloud.api, host, store)
        self.watch = Watcher(
            cloud.api,
            "h",
            store,
            reporter=self._reporter,
            heard=lambda state, update: self.updates.append(update),
            failed=print,
        )._watch_once
        self.watch()

    def report(self, problem):
        """Whether the server has it after one try."""
        self._reporter.tell(Report(problems=(problem,)))
        self._reporter._send_one()
        return self._cloud.api.list("agent")[0]["configurations"]["problems"] == [problem]


def test_an_agent_starts_over_when_the_server_has_lost_a_report(cloud, tmp_path):
    agent = Agent(cloud, tmp_path)
    assert agent.report("one")
    cloud.sql("UPDATE agents SET last_report = last_report - 1")
    assert agent.report("two")
    agent.watch()
    assert [update.complete for update in agent.updates] == [True, True]


def test_a_new_agent_is_not_overruled_by_the_last_ones_late_report(cloud, tmp_path):
    old = Agent(cloud, tmp_path)
    assert old.report("one")
    assert Agent(cloud, tmp_path).report("new")
    assert not old.report("late")
    assert old.report("late"), "one that is still running catches up with the numbers"


def test_a_quick_plug_takes_one_report_and_a_slow_one_is_not_kept_secret(cloud, tmp_path):
    reporter = Agent(cloud, tmp_path)._reporter

    def tell(port, *, wired=False):
        status = PortReport(port_id=port, binding_id="b", wired=wired, ready=True)
        reporter.tell(Report(ports=(status,)), plugging={"quick", "slow", "failed"})

    def is_sent_at_once():
        due, reporter._heartbeat_seconds = reporter._due, 1e9
        reporter._send_one()
        assert reporter._ports == reporter._outcomes == {}
        return due

    tell("quick")
    reporter.tell_outcome(order("quick"), Outcome(order_id="quick", live=True))
    assert not reporter._due
    tell("quick", wired=True)
    assert is_sent_at_once()

    tell("slow")
    assert not is_sent_at_once()
    reporter.tell_outcome(order("slow"), Outcome(order_id="slow", live=True))
    assert is_sent_at_once()

    tell("failed")
    reporter.tell_outcome(order("failed"), Outcome(order_id="failed", error="No."))
    assert is_sent_at_once()
    tell("a compute node's")
    assert is_sent_at_once()


@pytest.mark.parametrize("whose", ["nobody's", "another host's"])
def test_an_agent_whose_token_is_refused_does_not_say_that_it_is_ready(lab, host, whose):
    token = "qt_unknown"
    if whose == "another host's":
        token = lab.api.create("token", role="agent", hosts=["other"])["secret"]
    config = host.folder / "refused.conf"
    config.write_text(re.sub(r"(?m)^token = .*", f"token = {token}", host.config.read_text()))
    host.agent.stop()
    command = [*host.agent.command[:-1], host.inside / config.name]
    with host.popen(*command, stdout=subprocess.PIPE, text=True) as agent:
        try:
            assert agent.stdout.readline().startswith("The server refuses the token of host1.")
        finally:
            agent.terminate()

"""The agent's side of its protocol, a step at a time, against a real server."""

import pytest

from quantum.model import Host
from quantum.model.hoststate import Report
from quantum_agents.server import Reporter, Watcher
from quantum_agents.store import Store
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

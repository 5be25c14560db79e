"""Asking why, with the agents played by hand. tests/lab/test_why.py has the real faults."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from unittest.mock import Mock

import msgspec
import pytest
from click.testing import CliRunner

from quantum.cli.why import why
from quantum.client import Client
from quantum.core.why import questions
from quantum.model.diagnosis import Diagnosis
from quantum.model.hoststate import HostState
from quantum.model.questions import Answer, CrossingSeen, GuestSeen, Question
from quantum_agents.dhcp import Dhcp
from quantum_agents.gateway import Gateways
from quantum_agents.inquiry import inquirer, packets
from tests.support.protocol import linux_host, report, watch
from tests.support.waiting import wait_for

SOUND = GuestSeen(device="tap0", carrier=True, answers=True, switched=True, reply="open")


class Project:
    """Two guests on two hosts, all of which are this test's alone."""

    def __init__(self, cloud, **host):
        self.cloud, self.id = cloud, uuid.uuid4().hex[:8]
        self.token = cloud.token(self.id)
        self.hosts = [f"{self.id}-{n}" for n in "ab"]
        with Client(cloud.api.url, self.token) as member:
            self.network = cloud.network("10.0.0.0/24", client=member)
        for name in self.hosts:
            linux_host(cloud, name, port_filter=True, **host)
        self.web, self.db = map(self.port, ("web", "db"), self.hosts)

    def port(self, name, host=None, **fields):
        return self.cloud.port(self.network, host, name=name, project_id=self.id, **fields)

    def ask(self, token=None, **asked):
        body = {"diagnosis": asked}
        sent = {"token": token or self.token, "headers": self.headers}
        return self.cloud.http("POST", "/v2.0/diagnoses", body, **sent)

    def answered(self, met=True, listened=(0, 20), token=None, **asked):
        """`listened` is when the probes between hosts began before the answer, and ended."""
        cursors = {host: watch(self.cloud, host).cursor for host in self.hosts}
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(self.ask, token, timeout=30, **asked)
            for host in {port["binding:host_id"] for port in self._named(asked)}:
                (question,) = watch(self.cloud, host, cursors[host], wait=20).questions
                times = dict(zip(("began_ago", "ended_after"), listened, strict=True))
                crossed = CrossingSeen(met=met, largest=1500 * met, **times)
                answer = Answer(
                    question_id=question.id,
                    guests={each.port_id: SOUND for each in question.guests},
                    neighbours={each.key: met for each in question.neighbours},
                    crossings={each.key: crossed for each in question.crossings},
                )
                report(self.cloud, host, answers=[msgspec.to_builtins(answer)])
                self.knocks += question.knocks
            return asking.result().body["diagnosis"]

    knocks = ()
    headers = None

    def _named(self, asked):
        ports = self.cloud.api.list("port", project_id=self.id)
        return [p for p in ports if {p["name"], p["id"]} & {asked["target"], asked.get("source")}]


@pytest.fixture
def project(common):
    return Project(common)


def service_of(cloud):
    return cloud._serving._server.config.app._app.service


def results(diagnosis):
    return {step["check"]: step["result"] for step in diagnosis["steps"]}


def test_a_member_cannot_tell_whether_two_guests_share_a_host(project):
    apart = project.answered(target="web", source="db", protocol="tcp", port=22)
    assert apart["reachable"]
    assert set(results(apart).values()) == {"passed"}
    project.cloud.api.update("port", project.db["id"], {"binding:host_id": project.hosts[0]})
    assert project.answered(target="web", source="db", protocol="tcp", port=22) == apart
    assert project.id not in str(apart)


def test_a_repeat_under_one_idempotency_key_asks_the_hosts_again(project):
    project.headers = {"Idempotency-Key": "why"}
    for _ in range(2):
        assert results(project.answered(target="web", source="db"))["trunk"] == "passed"


def test_silence_between_hosts_counts_only_if_both_listened_at_once(project):
    for listened, result in [((0, 20), "failed"), ((0, 0), "not_checked")]:
        found = project.answered(met=False, listened=listened, target="web", source="db")
        assert results(found)["trunk"] == result


def test_a_members_probe_makes_no_guest_answer_a_stranger_that_it_may_not_call(project):
    api, mine = project.cloud.api, {"project_id": project.id}
    group = api.create("security_group", mine)
    api.create("security_group_rule", mine, security_group_id=group["id"], direction="ingress")
    api.update("port", project.web["id"], security_groups=[group["id"]])
    asked = {"target": "web", "source": "10.0.0.99", "protocol": "tcp", "port": 22}
    assert results(project.answered(**asked))["guest"] == "passed"
    for rule in group["security_group_rules"]:
        api.delete("security_group_rule", rule["id"])
    assert results(project.answered(**asked))["guest"] == "not_checked"
    assert [knock.source for knock in project.knocks] == ["10.0.0.99"]


def test_a_rule_for_other_addresses_is_named(project):
    rule = {"security_group_id": project.web["security_groups"][0], "direction": "ingress"}
    for port, prefix in ((22, "198.51.100.0/24"), (80, "192.0.2.0/24")):
        ports = {"protocol": "tcp", "port_range_min": port, "port_range_max": port}
        project.cloud.api.create("security_group_rule", rule | ports, remote_ip_prefix=prefix)
    steps = project.answered(target="web", protocol="tcp", port=22)["steps"]
    (text,) = (step["text"] for step in steps if step["check"] == "ingress")
    assert text.endswith("let TCP port 22 in from 198.51.100.0/24, but not from every address.")


def test_an_address_on_the_subnet_that_nothing_has_is_a_fault(project):
    asked = {"target": "10.0.0.99", "source": "web"}
    assert "Nothing answers at 10.0.0.99" in project.answered(met=False, **asked)["cause"]
    assert project.answered(**asked)["reachable"]
    project.cloud.api.update("network", project.network["id"], shared=True)
    assert project.answered(met=False, **asked)["reachable"]
    project.cloud.api.update("network", project.network["id"], shared=False)


def test_what_is_nearly_a_name_or_an_address_gets_its_own_hint(project):
    for target, words in {
        "web:22": "alone",
        "root@web": "alone",
        "10.0.0.2/24": "no prefix length",
        "10.0.0.256": "four numbers",
        "example.org": "DNS",
        "wbe": "port list",
    }.items():
        assert words in project.ask(target=target).body["NeutronError"]["message"]


def test_another_projects_port_is_as_one_that_does_not_exist(project):
    cloud = project.cloud
    stranger = cloud.token("stranger", role="reader")
    for name in (project.web["id"], "web", "10.0.0.2"):
        answer = project.ask(stranger, target=name)
        assert answer.status == 404
        assert project.id not in str(answer.body)
    agent = cloud.token(role="agent", hosts=project.hosts)
    assert project.ask(agent, target=project.web["id"]).status == 403
    reader = cloud.token(project.id, role="reader")
    assert project.answered(token=reader, target="web")["reachable"]


def test_a_silent_host_is_the_cause_and_leaves_no_question_behind(project):
    cloud, (host, other) = project.cloud, project.hosts
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(project.ask, cloud.admin_token, target=project.web["id"], timeout=1)
        wait_for(lambda: asking.done() or watch(cloud, host).questions)
        for question in watch(cloud, host).questions:
            report(cloud, other, answers=[{"question_id": question.id}])
        found = asking.result().body["diagnosis"]
    assert found["cause"] == f"The agent of {host} did not answer in time."
    assert found["fix"] == f"ssh root@{host} systemctl restart quantum-agent"
    assert results(found)["device"] == "not_checked"
    assert not any(service_of(cloud).read(lambda ctx: ctx.tx.all(questions.questions.select())))


def test_a_host_that_is_too_busy_to_look_does_not_make_a_path_clear(project, monkeypatch):
    cloud, host, told = project.cloud, project.hosts[0], []
    monkeypatch.setattr(inquirer, "_MOST_AT_ONCE", 0)
    services = [Mock(Dhcp), Mock(Gateways)]
    agent = inquirer.Inquirer(Mock(tell=told.append), Mock(), Mock(), services)
    cursor = watch(cloud, host).cursor
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(project.ask, target="web", timeout=30)
        hastens = agent.ask(HostState(), watch(cloud, host, cursor, wait=20).questions)
        report(cloud, host, answers=msgspec.to_builtins(told))
        answer = asking.result()
    assert (answer.status, "Ask again" in str(answer.body)) == (409, True), answer.body
    assert host not in str(answer.body)
    assert not hastens


def test_a_project_has_few_questions_at_once_and_those_of_a_dead_request_lapse(project):
    cloud, host = project.cloud, project.hosts[0]

    def abandon(seconds):
        ids = [str(uuid.uuid4()) for _ in range(questions.MOST_AT_ONCE)]
        for id in ids:
            asked = {host: Question(id=id, seconds=seconds)}
            service_of(cloud).write(
                lambda ctx, asked=asked: questions.ask(ctx, asked), project.token
            )
        return ids

    abandon(0)
    assert watch(cloud, host).questions == ()
    ids = abandon(600)
    assert project.ask(target="web").body["NeutronError"]["type"] == "TooManyQuestions"
    for id in ids:
        service_of(cloud).write(lambda ctx, id=id: questions.drop(ctx, id))


def test_a_guest_on_a_host_that_cannot_be_probed_is_not_called_sound(common):
    project = Project(common, runs_services=False)
    (port,) = watch(common, project.hosts[0]).ports
    said = {"port_id": port.id, "binding_id": port.binding_id, "wired": True}
    report(common, project.hosts[0], ports=[said])
    found = results(project.ask(target="web").body["diagnosis"])
    assert (found["device"], found["dhcp"], found["address"]) == ("passed", "failed", "not_checked")
    assert project.ask(target="db").body["diagnosis"]["cause"] == "The device of db is not wired."
    bare = project.port("bare", project.hosts[0], fixed_ips=[])
    assert "no IPv4 address" in project.ask(target=bare["id"]).body["diagnosis"]["cause"]


def test_bad_questions_are_refused_with_the_reason(project):
    twins = [project.port("twin")["id"] for _ in range(2)]
    metadata = service_of(project.cloud).read(lambda ctx: ctx.setup.metadata.address)
    for asked, words in [
        ({"source": "db"}, "no target"),
        ({"target": "twin"}, twins[1]),
        ({"target": "twin"}, project.id),
        ({"target": metadata, "source": "web"}, "metadata service"),
        ({"target": "web", "source": "web"}, "one port"),
        ({"target": "outside"}, "needs a guest"),
        ({"target": "web", "port": 22}, "go together"),
        ({"target": "web", "protocol": "tcp", "port": 0}, "out of range"),
        ({"target": "web", "timeout": 31}, "from 1 to 30"),
        ({"target": "web", "form": "db"}, "not a known key"),
        ({"target": "w\0"}, "NUL"),
        ({"target": "10.0.0.2", "source": "2001:db8::1"}, "two of one kind"),
        ({"target": "10.0.0.254", "source": "web"}, "Quantum's own"),
        *(
            ({"target": "web", "source": a}, "routable")
            for a in ("fe80::1", "224.0.0.1", "0.0.0.0")
        ),
    ]:
        answer = project.ask(**asked)
        assert (answer.status, words in str(answer.body)) == (400, True), (asked, answer.body)


def test_the_command_prints_names_as_text_and_tells_a_fault_from_a_failure_to_ask(common):
    project = Project(common, runs_services=False)
    port = project.port("a\x1b[2J\nb; reboot", admin_state_up=False)
    runner = CliRunner(env={"QUANTUM_URL": common.api.url, "QUANTUM_TOKEN": project.token})
    result = runner.invoke(why, [port["id"]], color=True)
    assert result.exit_code == 1
    assert "The port of a [2J b; reboot is disabled." in result.output
    assert f"openstack port set --enable {port['id']}" in result.output
    for words in (["nobody"], ["web", "--tcp=1", "--udp=1"], ["web", "--timeout=nan"]):
        assert runner.invoke(why, words).exit_code == 2


def test_a_clear_answer_ends_with_what_was_not_checked(project, monkeypatch):
    found = msgspec.convert(project.answered(target="web"), Diagnosis)
    monkeypatch.setattr(Client, "request", lambda *_, **__: {"diagnosis": found})
    env = {"QUANTUM_URL": project.cloud.api.url, "QUANTUM_TOKEN": project.token}
    assert CliRunner(env=env).invoke(why, ["web"]).output.splitlines()[-2:] == [
        "No fault was found in what was checked.",
        "But:   No path was walked. Name a source, or a TCP or UDP port such as 22.",
    ]


def test_no_frame_of_a_guests_can_break_a_probe():
    chance, mac = random.Random(1), bytes(6)
    for ends in (("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2")):
        one, other = map(ip_address, ends)
        sent = packets.Ip(one, other, 6, packets.opening(6, one.version, 50000, 22))
        reset = packets.Ip(other, one, 6, packets.segment(22, 50000, packets.RST))
        samples = [packets.ip_frame(mac, mac, reset), packets.who_has(one, mac)]
        assert packets.reply_to(sent, packets.as_ip(samples[0])) == "closed"
        assert packets.as_word(samples[1]).sought == one
        for _ in range(2000):
            data = bytearray(chance.choice(samples))
            data[chance.randrange(len(data))] = chance.choice([0, 1, 3, 58, 255])
            data = bytes(data[: chance.randrange(len(data) + 1)])
            packets.as_word(data)
            if heard := packets.as_ip(data):
                assert packets.reply_to(sent, heard) in ("", "open", "closed")

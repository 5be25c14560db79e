"""`quantum lab demo`."""

import signal

import pytest

from quantum.lab import demo
from quantum.lab.cloud import Lab
from tests.lab.users import User
from tests.support.labs import PATIENCE
from tests.support.waiting import wait_for


@pytest.fixture
def user(tmp_path, lab_options):
    user = User(tmp_path / "lab", lab_options)
    user.env["TMPDIR"] = str(tmp_path)
    yield user
    if lab := Lab.find(user.folder):
        lab.down()


def test_the_demo_passes_cleans_up_and_its_closing_commands_work(user, tmp_path):
    story, _, ending = user.run("demo", *user.options).partition("To keep playing")
    assert "All 24 checks passed" in story
    assert user.processes() == set()
    assert list(tmp_path.iterdir()) == []

    assert user.shell(ending.partition("\n")[2]).count(" 0% packet loss") == 2
    assert list(tmp_path.iterdir()) == []


def test_the_demo_fails_when_the_networks_leak(lab_options, monkeypatch, capsys):
    """Here blue is only another name for red's VLAN, as it would be if nothing kept them apart."""
    made = []
    make_network = Lab.network

    def the_same_network(lab, cidr, name):
        made.append(made[0] if made else make_network(lab, cidr))
        return {**made[0], "name": name}

    monkeypatch.setattr(Lab, "network", the_same_network)
    blue = [("host1", "10.0.0.21"), ("host2", "10.0.0.22"), ("host1", "10.0.0.14")]
    monkeypatch.setitem(demo._GUESTS, "blue", blue)

    assert demo.run(**lab_options) is False
    story = capsys.readouterr().out
    assert "✗ 10.0.0.13 does not answer blue1" in story
    assert "4 of 24 checks failed" in story


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_ends_its_lab_and_not_the_users(lab, lab_options, tmp_path, number):
    user = User(lab.folder, lab_options)
    user.env["TMPDIR"] = str(tmp_path)
    with user.popen("demo", *user.options) as process:
        next(line for line in process.stdout if "leased" in line)
        process.send_signal(number)
        assert process.wait(PATIENCE) != 0
    if number == signal.SIGKILL:
        wait_for(lambda: not user.processes(), "the lab to end with its owner")
    else:
        assert user.processes() == set()
        assert list(tmp_path.iterdir()) == []
    assert lab.api.list("network") == []

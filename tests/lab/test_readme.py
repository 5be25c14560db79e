"""The README's commands, as they are written."""

import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from quantum.lab.cloud import Lab
from quantum.lab.places import Place
from tests.lab.users import User
from tests.support.labs import PATIENCE
from tests.support.servers import environment
from tests.support.waiting import wait_for

CHECKOUT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```\w*\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
MAKE, WALK, WHY, SERVER, CLIENT = BLOCKS  # A new block needs a test.


@pytest.fixture
def user(tmp_path, lab_options):
    """In a folder like a checkout. The tests are root already, and may have no sudo."""
    user = User(tmp_path / "lab", lab_options)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "sudo").symlink_to("/usr/bin/env")
    user.env["PATH"] = f"{tmp_path}:{user.env['PATH']}"
    yield user
    if lab := Lab.find(user.folder):
        lab.down()


@pytest.mark.parametrize(
    ("plugin", "network"),
    [
        ("basic_vlan", "private_network"),
        ("flat_dhcp", "flat_dhcp"),
        ("project_vlan", "private_network"),
    ],
)
def test_a_new_project_boots_a_guest_and_logs_in_from_outside(user, tmp_path, plugin, network):
    assert "--network" not in WALK
    script = WALK.replace("lab up\n", f"lab up --plugin {plugin} {' '.join(user.options)}\n")
    walk, ending = script.split("lab down")
    define, (closed, allow, login) = walk.splitlines()[0], walk.partition("lab allow")
    assert " 0% packet loss" in user.shell(closed, cwd=tmp_path, input="")
    if plugin == "basic_vlan":
        ask_why(user, define, tmp_path)
    printed = user.shell(f"{define}\n{allow}{login}", cwd=tmp_path, input="")
    assert printed.splitlines()[-1] == "web"

    lab = Lab.find(user.folder)
    (web,), (floating,) = lab.guests, lab.api.list("floatingip", project_id="blue")
    found = lab.api.get("network", web.vif.network_id)
    assert (found["name"], found["provider:plugin"]) == (network, plugin)
    assert f"from {lab.outside.address}:" in (web.folder / "sshd.log").read_text()
    keyless = ["ssh", "-F", "none", "-i", "/dev/null", "-oIdentitiesOnly=yes", "-oBatchMode=yes"]
    keyless += ["-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
    refused = lab.outside.run(*keyless, f"root@{floating['floating_ip_address']}", check=False)
    assert "Permission denied (publickey)" in refused.stderr

    user.shell(f"{define}\nlab down{ending}", cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".venv", "sudo"]


def ask_why(user, define, folder):
    commands = "\n".join(re.findall(r"(?m)^\$ (.*)", WHY))
    (cause,) = re.findall(r"(?m)^Cause: .*", WHY)
    script = f"{define}\nlab expose web\n{commands} || [ $? = 1 ]"
    # A busy host may not answer in time, and that is then the cause.
    wait_for(lambda: cause in user.shell(script, cwd=folder), cause, PATIENCE)


def test_its_make_targets_are_there():
    """test_demo.py runs the demo, and `make test` is what runs this."""
    for line in MAKE.splitlines():
        words = shlex.split(line, comments=True)
        assert re.search(rf"(?m)^{words[1]}:", (CHECKOUT / "Makefile").read_text()), line


def test_a_server_runs_with_no_config(tmp_path):
    """tests/install has the real pip install. Namespaces keep the usual port free."""
    make, install, serve = SERVER.splitlines()
    assert install == "pip install . python-openstackclient"
    (tmp_path / "quantum-env").symlink_to(sys.prefix)
    activate = make.removeprefix("python3 -m venv ~/quantum-env && ")
    env = environment(HOME=tmp_path, XDG_STATE_HOME="", no_proxy="*")
    options = {"env": env, "stdout": subprocess.PIPE, "text": True}
    machine = Place(tmp_path / "machine", None)
    with ExitStack() as stack:
        lifeline, _ = (stack.enter_context(end) for end in socket.socketpair())
        machine.open(lifeline.fileno())
        stack.callback(machine.close)
        server = machine.popen("bash", "-ec", f"{activate}\n{serve}", **options)
        assert "127.0.0.1:9696" in stack.enter_context(server.stdout).readline()
        client = machine.popen("bash", "-ec", CLIENT, **options)
        shown = client.communicate()[0].rpartition("-+\n")[2]
    assert client.returncode == 0
    assert "DOWN" in shown
    assert "compute1" in shown

"""The README's walk-through, as it is written: from a new project to an ssh login from outside."""

import re
import sys
from pathlib import Path

import pytest

from quantum.lab.cloud import Lab
from tests.lab.users import User

README = Path(__file__).parents[2] / "README.md"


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
    blocks = re.findall(r"```sh\n(.*?)```", README.read_text(), re.DOTALL)
    (script,) = (block for block in blocks if "lab up\n" in block)
    assert "--network" not in script
    script = script.replace("lab up\n", f"lab up --plugin {plugin} {' '.join(user.options)}\n")
    walk, ending = script.split("lab down")
    printed = user.shell(walk, cwd=tmp_path, input="")
    assert " 0% packet loss" in printed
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

    user.shell(f"{walk.splitlines()[0]}\nlab down{ending}", cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".venv", "sudo"]

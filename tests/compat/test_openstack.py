"""Every `openstack` command for what Quantum serves, by the clouds.yaml that the server wrote."""

import io
import logging
import os
import re
import shlex
from importlib.metadata import entry_points
from pathlib import Path
from string import Template

import pytest
import yaml
from openstackclient.shell import OpenStackShell
from osc_lib.clientmanager import ClientManager

from tests.support.protocol import linux_host
from tests.support.servers import ServerProcess

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

LINE = re.compile(r"(?:\$(\w+) = )?(?:(member): )?(.*?)(?: (=>|!!)(.*))?")
TEXT = Path(__file__).with_name("openstack_commands.txt").read_text()
STEPS = [LINE.fullmatch(line) for line in TEXT.splitlines() if line and line[0] != "#"]

# docs/clients.md lists these.
NOT_SERVED = (
    "address_group_",
    "address_scope_",
    "availability_zone_",
    "default_security_group_rule_",
    "floating_ip_port_forwarding_",
    "limits_",
    "local_ip_",
    "network_agent_router_set",
    "network_flavor_",
    "network_l3_conntrack_helper_",
    "network_meter_",
    "network_qos_",
    "network_rbac_",
    "network_segment_range_",
    "network_subport_",
    "network_trunk_",
    "router_add_gateway",
    "router_ndp_proxy_",
    "router_remove_gateway",
    "security_group_default_statefulness_",
)
NEED_NO_SERVER = ("cloud_cache_", "configuration_")


class Shell:
    """Runs commands as the interactive mode does, since a process for each takes over a second."""

    def __init__(self, cloud):
        self._shell = OpenStackShell()
        self._shell.stdout = self._shell.stderr = self._said = io.StringIO()
        self._shell.configure_logging = self._configure_logging
        assert self._shell.run(["--os-cloud", cloud, "token", "issue"]) == 0

    def _configure_logging(self):
        """The client's own would take over this process's logging."""
        self._shell.log_configurator = type("Idle", (), {"configure": id, "dump_trace": False})

    def run(self, words):
        for api in ("identity", "network"):  # Or it would keep the first shell's, and its token.
            vars(ClientManager)[api]._handle = None
        self._said.seek(0), self._said.truncate()
        return self._shell.run_subcommand(words), self._said.getvalue()


@pytest.fixture
def shells(tmp_path, monkeypatch):
    with ServerProcess(tmp_path, "[quotas]") as server:
        linux_host(server, "host1")
        for name in ("net1", "net2"):
            linux_host(server, name, network_host=True)
        written = (server.state / "clouds.yaml").read_text()
        secret = server.api.create("token", role="member", project_id="green")["secret"]
        texts = {"admin": written, "member": written.replace(server.token, secret)}
        clouds = {who: yaml.safe_load(text)["clouds"]["quantum"] for who, text in texts.items()}
        (tmp_path / "clouds.yaml").write_text(yaml.safe_dump({"clouds": clouds}))
        for name in [name for name in os.environ if name.startswith("OS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(tmp_path / "clouds.yaml"))
        yield {who: Shell(who) for who in clouds}


def words(text):
    return sorted(re.findall(r"[^\s\[\]{},']*[^\s\[\]{},':]", text))


def test_each_command_works(shells, caplog):
    caplog.set_level(logging.WARNING)
    kept, failures = {}, []
    for step in STEPS:
        name, who, command, sign, wanted = step.groups()
        command, wanted = (Template(text or "").substitute(kept) for text in (command, wanted))
        caplog.clear()
        plain = ["-f", "value"] if name or sign == "=>" else []
        status, out = shells[who or "admin"].run([*shlex.split(command), *plain])
        if sign == "!!":
            right = status != 0 and wanted.strip() in caplog.text
        elif wanted.endswith("..."):
            right = status == 0 and {*words(wanted[:-3])} <= {*words(out)}
        else:
            right = status == 0 and (not sign or words(wanted) == words(out))
        if not right:
            failures.append(f"{step[0]}\n{out}{caplog.text}")
        kept[name] = out.strip()
    assert not failures, "\n".join(failures)


def test_no_command_is_left_out():
    groups = ("openstack.network.v2", "openstack.common")
    known = {each.name for group in groups for each in entry_points(group=group)}
    run = {f"{step[3].replace(' ', '_')}_" for step in STEPS if step[4] != "!!"}
    covered = {name for name in known if any(line.startswith(f"{name}_") for line in run)}
    assert len(covered) > 70
    assert [
        name for name in known - covered if not name.startswith(NOT_SERVED + NEED_NO_SERVER)
    ] == []

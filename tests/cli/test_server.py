"""The `quantum` command, run as users run it."""

import signal
import socket
import stat

import pytest

from quantum.client import Client
from quantum.config import Config
from quantum.errors import HTTPUnauthorized, Unreachable
from quantum.model import Host
from quantum_agents.settings import AgentSettings
from tests.support.servers import ServerProcess, call, quantum


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("cli")) as server:
        server.env = {"QUANTUM_URL": server.url, "QUANTUM_TOKEN": server.token}
        yield server


def refused(result):
    assert result.returncode != 0
    assert (result.stdout, "Traceback" in result.stderr) == ("", False), result.stderr
    return result.stderr


def test_a_first_start_prints_one_line_writes_private_files_and_stops_cleanly(tmp_path):
    with ServerProcess(tmp_path) as server:
        for name in ("admin.token", "clouds.yaml"):
            assert stat.S_IMODE((server.state / name).stat().st_mode) == 0o600
            assert server.token in (server.state / name).read_text()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
        assert (server.process.stdout.read(), server.log.read_text()) == ("", "")


def test_start_up_mistakes_are_one_clear_error(tmp_path, server):
    def start(*options):
        return refused(quantum("server", "--state-dir", tmp_path / "state", *options))

    (tmp_path / "bad.conf").write_text("[server]\n\nplugin = basic_vlan\n")
    assert "bad.conf, line 3" in start("--config", tmp_path / "bad.conf")
    assert "No such file" in start("--config", tmp_path / "none.conf")
    assert "in use" in start("--listen", server.url.removeprefix("http://"))
    assert "quantum cert create" in start("--listen", "0.0.0.0:0")
    assert not (tmp_path / "state").exists()
    assert server.url in start("--state-dir", server.state, "--listen", "127.0.0.1:0")


def test_a_token_is_made_listed_and_revoked(server):
    made = quantum(
        "token",
        "create",
        "--project",
        "blue",
        "--role",
        "reader",
        "--expires-in",
        "1h",
        **server.env,
    )
    token = made.stdout.removesuffix("\n")
    assert call(server.url, token, "GET", "/v2.0/networks").status == 200
    listed = quantum("token", "list", "--state-dir", server.state).stdout
    assert [line.split()[1:3] for line in listed.splitlines() if "blue" in line] == [
        ["reader", "blue"]
    ]
    assert token not in listed
    assert "admin role" in refused(
        quantum("token", "list", **server.env | {"QUANTUM_TOKEN": token})
    )
    assert quantum("token", "revoke", "-", input=made.stdout, **server.env).returncode == 0
    assert call(server.url, token, "GET", "/v2.0/networks").status == 401


def test_an_agents_token_may_name_several_hosts(server):
    token = quantum("token", "create", "--host", "a", "--host", "b", **server.env).stdout.strip()
    statuses = [call(server.url, token, "GET", f"/v2.0/hosts/{h}/state").status for h in "abc"]
    assert statuses == [404, 404, 403]


def test_commands_say_how_to_reach_a_server(tmp_path):
    assert "QUANTUM_URL" in refused(quantum("token", "list", XDG_STATE_HOME=tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as closed:
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
    assert "QUANTUM_TOKEN" in refused(quantum("token", "list", QUANTUM_URL=url))
    assert "running?" in refused(quantum("token", "list", QUANTUM_URL=url, QUANTUM_TOKEN="t"))


def test_a_lost_admin_token_is_replaced_from_the_state_folder(tmp_path):
    assert "no database" in refused(quantum("token", "reset-admin", "--state-dir", tmp_path))
    with ServerProcess(tmp_path) as server:
        (server.state / "admin.token").unlink()
        assert "reset-admin" in refused(quantum("token", "list", "--state-dir", server.state))
        new = quantum("token", "reset-admin", "--state-dir", server.state).stdout
        assert new == (server.state / "admin.token").read_text()
        assert new.strip() in (server.state / "clouds.yaml").read_text()
        assert call(server.url, new.strip(), "GET", "/v2.0/tokens").status == 200
        with pytest.raises(HTTPUnauthorized):
            server.api.list("token")


def test_a_new_host_gets_a_config_that_reaches_the_server_over_tls(tmp_path):
    state = ["--state-dir", tmp_path / "state"]
    assert quantum("cert", "create", "localhost", *state).returncode == 0
    assert "--replace" in refused(quantum("cert", "create", "localhost", *state))
    assert stat.S_IMODE((tmp_path / "state/server.key").stat().st_mode) == 0o600
    with ServerProcess(tmp_path) as server:
        assert server.url.startswith("https://")
        options = ["--uplink", "physnet1:eth1", "--hypervisor", "netns", "--switch", "ovs"]
        printed = quantum("host", "config", "node1", *options, *state).stdout
        assert "PRIVATE" not in printed
        agent = Config(printed).section("agent", AgentSettings)
        assert (agent.host, agent.uplinks) == ("node1", {"physnet1": "eth1"})
        assert (agent.hypervisor, agent.switch) == ("netns", "ovs")
        host = Host(name="node1", hypervisor="libvirt", switch="ovs", vif_type="ovs")
        with Client(agent.server, agent.token, ca=agent.ca_certificate) as client:
            client.request("PUT", "/hosts/node1", host, reply=object)
        with pytest.raises(Unreachable, match="certificate"):
            Client(agent.server, agent.token).list("network")

        assert quantum("host", "list", *state).stdout.splitlines()[1].split()[:2] == [
            "node1",
            "alive",
        ]
        assert "Did you mean 'node1'" in refused(quantum("host", "evict", "node", *state))
        assert "--force" in refused(quantum("host", "evict", "node1", *state))
        assert quantum("host", "evict", "node1", "--force", *state).returncode == 0
        assert server.api.list("agent") == []


def test_plugins_lists_what_is_installed_and_what_is_broken():
    rows = {tuple(line.split()[:2]): line for line in quantum("plugins").stdout.splitlines()}
    assert "UNUSABLE" not in rows["plugin", "basic_vlan"] + rows["switch", "ovs"]
    assert "lacks allocate" in rows["plugin", "lacks_allocate"]


def test_a_listener_is_listed_and_resynced(tmp_path):
    with ServerProcess(tmp_path, "[server]\nlisteners = diary\n[diary]\nfolder = .\n") as server:
        state = ["--state-dir", server.state]
        assert quantum("listener", "resync", "diary", *state).returncode == 0
        assert "could not be found" in refused(quantum("listener", "resync", "other", *state))
        assert quantum("listener", "list", *state).stdout.splitlines()[1].startswith("diary")


def test_a_remote_hosts_config_shows_what_its_driver_needs(server):
    command = ["host", "config", "esx1", "--hypervisor", "esx"]
    printed = quantum(*command, **server.env).stdout
    assert "uplinks" not in printed
    assert printed.endswith("# url =\n# username =\n# password =\n# switches =\n")
    assert "leave out --uplink" in refused(quantum(*command, "--uplink", "a:b", **server.env))

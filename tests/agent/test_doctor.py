"""`quantum doctor` in a lab's hosts, with one thing broken at a time."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from quantum.lab.places import Place
from tests.support.doctor import Said
from tests.support.waiting import wait_for

_FORKERS = {}


@pytest.fixture(scope="module", autouse=True)
def _forkers_end():
    yield
    while _FORKERS:
        with _FORKERS.popitem()[1]:
            pass


def run(host, *words, hidden=()):
    """Its output and status. What is `hidden`, a program or an `import`, seems not installed."""
    if host not in _FORKERS:
        script = Path(__file__).parents[1] / "support/forking_doctor.py"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        _FORKERS[host] = host.popen(sys.executable, "-P", script, text=True, **pipes)
    print(json.dumps([words, hidden]), file=_FORKERS[host].stdin, flush=True)
    return json.loads(_FORKERS[host].stdout.readline())


def doctor(host, *words, hidden=()):
    return Said(*run(host, *words, hidden=hidden))


def mend(host, text):
    host.run(*shlex.split(re.search(r"Run `(.*?)`", text)[1]))


@pytest.fixture
def check(lab, host, tmp_path):
    """Examines the host by its own config, with these keys of [agent] changed."""

    def examine(*words, more="", hidden=(), **keys):
        text = host.config.read_text()
        for key, value in keys.items():
            text = re.sub(rf"(?m)^{key} = .*\n", "", text)
            text = text.replace("[agent]\n", f"[agent]\n{key} = {value}\n")
        (path := tmp_path / "agent.conf").write_text(text + more)
        path.chmod(0o600)
        return doctor(host, f"--config={path}", *words, hidden=hidden)

    return examine


@pytest.fixture
def spare(host, undo):
    """A NIC that is down, and that the running agent does not know."""
    host.ip("link add spare type veth peer name cable")
    undo.callback(host.ip, "link del spare")


def picture(lab, host):
    script = "ip -d link; ip -4 address; ip netns; nft -s list ruleset; ls -R /run/netns"
    script += "; ovs-vsctl show" * (lab.switch == "ovs")
    return host.run("sh", "-c", script, check=False).stdout


def test_a_sound_host_passes_on_both_switches(each_lab):
    lab, host = each_lab, each_lab.hosts[0]
    lab.guest(lab.network("10.0.0.0/24", subnet={"enable_dhcp": False}), host)
    said = doctor(host, f"--config={host.config}")
    if lab.filters:
        assert not said.all("failed"), said.output
    else:
        said.fails("switch", "cannot filter")
    passed = {check for check, _ in said.all("passed")}
    assert passed >= {"config", "server", "programs", "kernel", "uplinks", "networks", "agent"}
    said.has("warning", "certificate", "in clear")


def test_before_set_up_it_needs_no_config_and_changes_nothing(lab, host, spare, check, tmp_path):
    host.agent.signal(signal.SIGSTOP)  # It may still be clearing up after another test.
    before = picture(lab, host)
    said = doctor(host, "--uplink=physnet1:spare")
    said.has("not checked", "config", "`quantum host config`")
    said.has("not checked", "uplinks", "spare is down")
    has_vlans = (
        host.run(
            "ip",
            "link",
            "add",
            "link",
            "cable",
            "name",
            "v",
            "type",
            "vlan",
            "id",
            "2",
            check=False,
        ).returncode
        == 0
    )
    if has_vlans:
        host.ip("link del v")
    said.has(*(("passed", "kernel", "vlan") if has_vlans else ("failed", "kernel", "8021q")))
    doctor(host, "--switch=linuxbridge").has("warning", "uplinks", "There is none")

    token = lab.api.create("token", role="agent", hosts=["new"])["secret"]
    new = {"host": "new", "token": token, "state_dir": tmp_path / "new", "uplinks": "a:spare"}
    check(**new).has("passed", "server", "Not registered yet: new")
    assert picture(lab, host) == before
    assert not (tmp_path / "new").exists()
    assert not lab.api.list("agent", host="new")


def test_the_config(host, check, tmp_path):
    assert "Did you mean 'uplinks'?" in check(uplink="a:b").fails("config", "line 2")
    check(more="[dhcp]\nnonsense = 1\n").fails("config", "[dhcp] nonsense")
    check(ca_certificate="absent.crt", server="https://127.0.0.1:9").fails("config", "to trust")
    doctor(host, f"--config={tmp_path}/absent").fails("config", "Cannot read")
    shutil.copy(host.config, exposed := tmp_path / "an open.conf")
    exposed.chmod(0o644)
    mend(host, doctor(host, f"--config={exposed}").has("warning", "config", "every user"))
    assert exposed.stat().st_mode & 0o777 == 0o600
    for words, status, complaint in (
        (["--switch=ovss"], 1, "Did you mean 'ovs'?"),
        (["--uplink=eth1"], 2, "like physnet1:eth1"),
        (["--switch=ovs", f"--config={exposed}"], 2, "stand in for a config"),
    ):
        output, code = run(host, *words)
        assert (code, complaint in output) == (status, True), output


def test_the_state_folder(lab, host, red, check, tmp_path):
    check(state_dir=host.config / "below").fails("state", "is not a folder")
    (tmp_path / "state.jsonl").write_text("torn\n")
    check(state_dir=tmp_path).has("warning", "state", "cannot be read")
    (tmp_path / "format").write_text("99\n")
    check(state_dir=tmp_path).fails("state", "A newer agent")


def test_each_server_and_the_token(lab, host, check):
    good = re.search(r"server = (.*)", host.config.read_text())[1]
    said = check(server=f"http://127.0.0.1:9, {good}")
    said.fails("server", "No answer from http://127.0.0.1:9")
    said.has("passed", "server", good)
    check(token="qt_unknown").fails("server", "`quantum token create --host NAME`")
    other = lab.api.create("token", role="agent", hosts=["other"])["secret"]
    assert other not in check(token=other).fails("server", "not for host 'host1', but for other")


def test_programs(check):
    assert not check(hidden=["keepalived"]).all("failed")
    said = check(hidden=["dnsmasq", "keepalived", "nft"], network_host="true")
    for package in ("dnsmasq-base", "keepalived", "nftables"):
        said.has("failed", "programs", f"Install {package}.")
    said.has("not checked", "firewalls", "`nft`")


def test_a_missing_sdk_only_warns(check):
    check(hypervisor="libvirt").has("passed", "hypervisor", "libvirt")
    check(hypervisor="libvirt", hidden=["import libvirt"]).has("warning", "hypervisor", "install")


def test_the_real_command_without_the_rights(host):
    def without(capability):
        command = [sys.executable, "-m", "quantum", "doctor", f"--config={host.config}"]
        return host.popen(
            "setpriv", f"--bounding-set=-{capability}", *command, stdout=subprocess.PIPE, text=True
        )

    with without("net_admin") as user, without("sys_admin") as container:
        Said(user.stdout.read(), user.wait()).fails("rights", "Run it as root")
        Said(container.stdout.read(), container.wait()).fails("kernel", "network namespace")


def test_uplinks(host, spare, check, undo):
    check(uplinks="a:eth9").fails("uplinks", "eth9 for a does not exist")
    check(tunnel_address="192.0.2.77").fails("uplinks", "has no address 192.0.2.77")
    host.ip("link set spare up")
    check(uplinks="a:spare").fails("uplinks", "has no carrier")
    undo.callback(host.ip, "link del theirs")
    host.ip("link add theirs type bridge", "link set spare master theirs")
    check(uplinks="a:spare").fails("uplinks", "is a part of theirs")
    doctor(host, "--uplink=a:spare").has("failed", "uplinks", "is a part of theirs")


def test_the_mtu_and_the_hosts_own_networks(lab, host, spare, check):
    host.ip("link set cable up", "link set spare mtu 1400 up")
    check(uplinks="physnet1:spare").has("warning", "mtu", "1400, below the 1500")
    check("--mtu=9000", uplinks="").fails("mtu", "eth0 has MTU 1500, below the 9000")
    network = lab.trunk_network(mtu=1450)
    lab.api.create("port", {"binding:host_id": host.name}, network_id=network["id"])
    check(uplinks="other:spare").fails("networks", "no uplink for physnet1")
    said = check(uplinks="physnet1:spare")
    assert network["id"] in said.fails("networks", "1450, is above the 1400")
    wait_for(lambda: network["id"] in (host.state_dir / "state.jsonl").read_text())
    alone = check(uplinks="physnet1:spare", server="http://127.0.0.1:9")
    alone.has("failed", "networks", "1450, is above the 1400")
    check(host="renamed").has("failed", "state", "holds the ports of 'host1'")
    mend(host, said.has("warning", "mtu", "spare"))
    assert not check(uplinks="physnet1:spare").all("failed")


def test_networks_that_linux_bridges_or_tunnels_cannot_carry(lab, host, spare, tmp_path):
    flat = {"provider:network_type": "flat", "provider:physical_network": "public"}
    for fields in (flat, {"provider:network_type": "vxlan"}):
        network = lab.api.create("network", fields)
        lab.api.create("port", {"binding:host_id": host.name}, network_id=network["id"])
    host.ip("link set cable up", "link set spare mtu 1480 up", "address add 192.0.2.7/32 dev spare")
    (config := tmp_path / "bridges.conf").write_text(
        "[agent]\n"
        + "".join(re.findall(r"(?m)^(?:server|token|host) = .*\n", host.config.read_text()))
        + f"state_dir = {tmp_path}\nuplinks = public:spare\ntunnel_address = 192.0.2.7\n"
    )
    said = doctor(host, f"--config={config}")
    said.has("failed", "networks", "spare has an address of the host's")
    said.has("failed", "networks", "needs 1500 in a tunnel, which is above the 1480 of spare")


@pytest.mark.parametrize(
    ("family", "hook", "body", "verdict", "words"),
    [
        ("ip", "forward", "policy drop", "failed", "drops by default"),
        ("bridge", "forward", "policy drop", "failed", "drops by default"),
        ("inet", "forward", "policy accept; reject", "warning", "may refuse them"),
        ("inet", "input", "policy drop; meta l4proto != udp accept", "warning", "UDP port 4789"),
    ],
)
def test_another_firewall_is_named_and_its_mend_mends(
    host, undo, tmp_path, family, hook, body, verdict, words
):
    def look():
        return doctor(host, f"--config={config}")

    (config := tmp_path / "agent.conf").write_text(
        f"[agent]\nserver = http://127.0.0.1:9\ntoken = x\ntunnel_address = {host.address}\n"
    )
    chain = f"chain wall {{ type filter hook {hook} priority 0; {body}; }}"
    host.run("nft", "-f", "-", input=f"table {family} theirs {{\n{chain}\n}}\n")
    undo.callback(host.run, "nft", "delete", "table", family, "theirs")
    text = look().has(verdict, "firewalls", f"chain wall of table {family} theirs")
    assert words in text
    mend(host, text)
    look().has("passed", "firewalls", "None")


def test_a_legacy_firewall_is_named_and_its_mend_mends(tmp_path, undo):
    """On a machine of its own, as nothing takes a legacy table away again."""
    (machine := Place(tmp_path / "legacy", None)).open()
    undo.callback(machine.close)
    machine.ip("address add 192.0.2.7/32 dev lo")
    (config := tmp_path / "agent.conf").write_text(
        "[agent]\nserver = http://127.0.0.1:9\ntoken = x\ntunnel_address = 192.0.2.7\n"
    )
    chains = [("iptables", "FORWARD", "failed"), ("ip6tables", "FORWARD", "failed")]
    chains.append(("iptables", "INPUT", "warning"))
    for tool, chain, _ in chains:
        machine.run(f"{tool}-legacy", "-P", chain, "DROP")
    machine.run("iptables-legacy", "-A", "INPUT", "-i", "lo", "-j", "ACCEPT")
    said = doctor(machine, f"--config={config}")
    for tool, chain, verdict in chains:
        mend(machine, said.has(verdict, "firewalls", f"chain {chain} of {tool}-legacy"))
    doctor(machine, f"--config={config}").has("passed", "firewalls", "None")


@pytest.mark.ovs
def test_open_vswitch_and_the_agent(lab, host, check, tmp_path, undo):
    def section(**keys):
        text = host.config.read_text().partition("[ovs]")[0]
        text = re.sub(r"state_dir = .*", f"state_dir = {tmp_path}", text)
        keys = {"datapath_type": lab.datapath, **keys}
        lines = "".join(f"{key} = {value}\n" for key, value in keys.items())
        (path := tmp_path / "ovs.conf").write_text(f"{text}[ovs]\n{lines}")
        return doctor(host, f"--config={path}")

    section(run_dir="/run/nowhere").fails("switch", "database does not answer")
    section(bridge="eth0").has("failed", "switch", "someone else's")
    said = section(bridge="br-new")
    said.has("passed", "switch", "br-new")
    said.has("failed", "uplinks", "eth1 for physnet1 is a part of another Open vSwitch bridge")
    assert "br-new" not in host.run("ovs-vsctl", "list-br").stdout
    if not Path("/sys/module/openvswitch").exists():
        section(datapath_type="system").fails("switch", "`modprobe openvswitch`")
    host.part("ovs-vswitchd").stop(signal.SIGKILL)
    check().fails("switch", "ovs-vswitchd is not running")
    host.agent.stop()
    check().has("failed", "agent", "is not running")
    token = lab.api.create("token", role="agent", hosts=["new"])["secret"]
    check(host="new", token=token, state_dir=tmp_path).has("warning", "agent", "is not running")

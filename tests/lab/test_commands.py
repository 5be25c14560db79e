"""The commands that work in a running lab, as a user runs them."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantum.lab.cloud import Lab
from quantum.lab.errors import LabError
from tests.lab.users import QUANTUM, User, guest_ports
from tests.support.labs import PATIENCE
from tests.support.waiting import wait_for


@pytest.fixture
def user(lab, lab_options):
    return User(lab.folder, lab_options)


@pytest.fixture
def web(lab):
    return lab.guest(lab.network("10.0.0.0/24", name="red"), lab.hosts[0], "web")


def test_boot_uses_the_only_network_and_otherwise_lists_them(lab, user):
    lab.public()
    red = lab.network("10.0.0.0/24", "fd10::/64", name="red")
    printed = user.run("boot", "a", "--host", "host1").split()
    (port,) = guest_ports(lab)
    assert printed == [ip["ip_address"] for ip in port["fixed_ips"]]
    assert (port["status"], port["binding:host_id"], port["dns_name"]) == ("ACTIVE", "host1", "a")

    twin = lab.network("10.1.0.0/24", name="red")
    for choice in ([], ["--network", "red"], ["--network", "green"]):
        error = user.refused("boot", "b", "--host", "host1", *choice)
        assert red["id"] in error
        assert twin["id"] in error
    no_dns_name = "b_2"
    printed = user.run("boot", no_dns_name, "--host", "host2", "--network", twin["id"])
    assert printed.startswith("10.1.0.")


def test_boot_gives_a_nic_for_each_network(lab, user):
    lab.network("10.0.0.0/24", name="front"), lab.network("10.0.1.0/24", name="back")
    printed = user.run("boot", "a", "--host", "host1", "--network", "front", "--network", "back")
    assert printed.split() == ["10.0.0.2", "10.0.1.2"]


def test_rm_deletes_only_the_ports_that_boot_made(lab, user, web):
    given = lab.api.create("port", network_id=web.vif.network_id, name="given")
    user.run("boot", "db", "--host", "host2", "--port", "given")
    assert "db has that port" in user.refused("boot", "c", "--host", "host1", "--port", "given")
    sleeper = web.popen("sleep", "infinity")

    user.run("rm", "web", "db")
    assert sleeper.wait(PATIENCE) == -signal.SIGKILL
    assert [port["id"] for port in guest_ports(lab)] == [given["id"]]
    for host in lab.hosts:
        assert "tap" not in host.run("ip", "-brief", "link").stdout
        assert not {"web", "db"} & set(host.run("ip", "netns").stdout.split())


def test_a_boot_that_fails_says_why_and_is_undone(lab, user):
    red = lab.network("10.0.0.0/24", mtu=9000)
    given = lab.api.create("port", network_id=red["id"])
    for choice in ([], ["--port", given["id"]]):
        error = user.refused("boot", "web", "--host", "host1", "--timeout", "1", *choice)
        assert "MTU" in error
        (port,) = guest_ports(lab)
        assert (port["id"], port["binding:host_id"]) == (given["id"], "")
        assert not (lab.folder / "places/web").exists()
        assert "tap" not in lab.hosts[0].run("ip", "-brief", "link").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["boot", "web", "--host", "host1"], "already a guest 'web'"),
        (["boot", "host3", "--host", "host1"], "keeps the name"),
        (["boot", "../x", "--host", "host1"], "cannot name a guest"),
        (["boot", "db", "--host", "hots1"], "Did you mean 'host1'?"),
        (["boot", "db", "--host", "host1", "--ssh-key", __file__], "not a public key"),
        (["exec", "wbe", "--", "true"], "Did you mean 'web'?"),
        (["rm", "web", "host1"], "no guest 'host1'"),
        (["stop", "trunk"], "not one of the machines"),
        (["restart", "host1", "agnet"], "Did you mean 'agent'?"),
        (["network", "blue", "10.0.0.0/24", "nonsense"], "nonsense"),
        (["router", "red", "rde"], "no network 'rde'"),
        (["expose", "wbe"], "Did you mean 'web'?"),
        (["allow", "tcp", "22-"], "like 22 or 8000-8080"),
        (["allow", "22"], "allow tcp 22"),
        (["allow", "icmp", "8"], "Only tcp, udp and sctp have ports"),
        (["allow", "tcp", "--from", "nonsense"], "nonsense"),
        (["up"], "already up"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_is_named_and_changes_nothing(lab, user, web, words, message):
    assert message in user.refused(*words)
    assert lab.guests == [web]
    assert web.running
    assert len(guest_ports(lab)) == len(lab.api.list("network")) == 1


def test_allow_adds_its_rules_to_the_default_group_once(lab, user):
    for _ in range(2):
        user.run("allow", "udp", "5000-5010")
    rules = lab.api.list("security_group_rule", protocol="udp")
    for rule in rules:
        lab.api.delete("security_group_rule", rule["id"])
    assert sorted((r["ethertype"], r["port_range_min"], r["port_range_max"]) for r in rules) == [
        ("IPv4", 5000, 5010),
        ("IPv6", 5000, 5010),
    ]


def test_router_takes_a_mode_and_a_failed_one_is_undone(lab, user, web):
    assert "router" in user.refused("expose", "web").lower()
    router = lab.api.get("router", user.run("router", "red", "--mode", "ha").strip())
    assert (router["distributed"], router["ha"]) == (False, True)
    assert router["external_gateway_info"]["network_id"] == lab.public()["id"]

    blue = lab.network("10.1.0.0/24", name="blue")
    user.refused("router", "blue", "red")
    assert [each["id"] for each in lab.api.list("router")] == [router["id"]]
    assert lab.api.list("port", network_id=blue["id"]) == []
    assert lab.api.list("floatingip") == []


def test_exec_passes_on_streams_arguments_folder_and_status(user, web, tmp_path):
    script = 'cat; hostname; ls /sys/class/net; pwd; echo "$1" >&2; yes | head -0; exit 7'
    words = ["exec", "web", "--", "sh", "-c", script, "sh", "--help $HOME"]
    result = user.attempt(*words, input="typed\n", cwd=tmp_path)
    lines = result.stdout.splitlines()
    assert (lines[:2], lines[-1]) == (["typed", "web"], str(tmp_path))
    assert "eth0" in lines
    assert (result.stderr, result.returncode) == ("--help $HOME\n", 7)
    assert user.attempt("exec", "web", "no-such-program").returncode == 127


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_exec_ends_the_command(user, number):
    waiter = "import signal as s; s.signal(2, s.SIG_DFL); print(flush=True); s.pause()"
    with user.popen("exec", "host1", "--", sys.executable, "-c", waiter) as process:
        process.stdout.readline()
        process.send_signal(number)
        process.communicate(timeout=PATIENCE)  # The pipes close only once the command has gone.
    assert process.returncode == -number


def test_exec_gives_a_shell_on_a_terminal_where_ctrl_c_stops_only_the_job(user, web):
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    command = ["setsid", "--ctty", QUANTUM, "lab", "exec", "web"]
    screen = bytearray()

    def shows(text):
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 4096))
        return text in screen

    shell = subprocess.Popen(command, env={**user.env, "SHELL": "bash"}, **streams)
    try:
        os.write(keyboard, f"ping {web.address}\n".encode())
        wait_for(lambda: shows(b"bytes from"), "ping to run")
        os.write(keyboard, b"\x03")
        wait_for(lambda: shows(b"packet loss"), "ping to stop")
        os.write(keyboard, b"exit 5\n")
        assert shell.wait(PATIENCE) == 5
    finally:
        shell.kill()
        os.close(keyboard)
        os.close(terminal)


def test_tcpdump_on_the_trunk_shows_the_tags(lab, user, web):
    # Not ping, which gives up on a silent address sooner than tcpdump may start.
    asker = web.popen("busybox", "arping", "-q", "-w", str(PATIENCE), "-I", "eth0", "10.0.0.99")
    seen = user.run("exec", "trunk", "--", "tcpdump", "-enc1", "-i", "trunk", "vlan and arp")
    asker.kill()
    assert f"vlan {web.vif.segment.segmentation_id}," in seen


def test_env_serves_the_stock_openstack_command(user, web):
    other = "export OS_CLOUD=other OS_USERNAME=me OS_PROJECT_NAME=mine OS_REGION_NAME=west"
    script = f'{other}; eval "$(quantum lab env)"; openstack network list --project admin -f json'
    assert [network["Name"] for network in json.loads(user.shell(script))] == ["red"]


def test_parts_and_guests_stop_and_start_and_status_shows_it(lab, user, web):
    assert re.search(rf"web +host1 +red +\d+ +{web.address} +ACTIVE", user.run("status"))
    user.run("stop", "host2", "agent", "--kill")
    lab.hosts[1].parts[0].stop()
    if lab.switch == "ovs":
        assert "agent needs ovsdb-server" in user.refused("start", "host2", "agent")
    user.run("stop", "server")
    status = user.run("status")
    assert re.search(r"host2 .* agent \(stopped\)", status)
    assert re.search(r"server .* off", status)
    assert "server is off" in user.refused("exec", "server", "true")

    user.run("start", "server")
    before = lab.hosts[0].agent.proc
    user.run("restart", "host1", "agent")
    assert lab.hosts[0].agent.proc != before
    assert "ready" in user.run("logs", "host1")
    user.run("stop", "web")
    assert re.search(r"web .* off", user.run("status"))
    user.run("start", "web")
    assert lab.api.get("port", web.port_id)["status"] == "ACTIVE"


def test_guests_boot_side_by_side(lab):
    red = lab.network("10.0.0.0/24")
    with ThreadPoolExecutor(6) as pool:
        guests = list(pool.map(lambda host: lab.guest(red, host), lab.hosts * 3))
    assert len({guest.name for guest in guests}) == 6
    assert set(Lab.find(lab.folder).guests) == set(guests)


def test_a_command_inside_the_lab_is_refused_and_harms_nothing(lab):
    command = ["env", f"QUANTUM_LAB={lab.folder}", sys.executable, "-m", "quantum", "lab", "down"]
    assert "inside a lab" in lab.hosts[0].run(*command, check=False).stderr
    assert lab.running


def test_a_guest_with_a_plugged_nic_does_not_move_and_takes_it_along_when_removed(lab):
    host, other = lab.hosts
    guest = lab.guest(lab.network("10.0.0.0/24"), host)
    lab.api.create("vif", instance=guest.name, host=host.name, network_id=lab.network()["id"])
    with pytest.raises(LabError, match="Unplug those first"):
        guest.move(other)
    guest.remove()
    assert guest_ports(lab) == []

"""A lab's coming and going: it leaves nothing, and harms nothing that is not its own."""

import signal
import subprocess
from pathlib import Path

import pytest

from quantum.lab import kernel
from quantum.lab.cloud import Lab
from quantum.lab.errors import LabError
from quantum.lab.folder import Folder, Record, boot_id
from tests.lab.users import QUANTUM, User, guest_ports, machine_state
from tests.support.labs import PATIENCE
from tests.support.waiting import wait_for


@pytest.fixture
def new_user(lab_options):
    users = []

    def make(folder):
        users.append(User(folder, lab_options))
        return users[-1]

    yield make
    for user in users:
        if lab := Lab.find(user.folder):
            lab.down()


@pytest.fixture
def user(new_user, tmp_path):
    return new_user(tmp_path / "lab")


def listening(pids):
    """The addresses on this machine's network on which these processes listen."""
    lines = subprocess.check_output(["ss", "-Hlnptu"], text=True).splitlines()
    return [line.split()[4] for line in lines if any(f"pid={pid}," in line for pid in pids)]


def test_a_second_lab_in_an_awkward_folder_works_and_goes_without_a_trace(lab, new_user, tmp_path):
    neighbour = lab.guest(lab.network("10.0.0.0/24", name="red"), lab.hosts[0], "web")
    user = new_user(tmp_path / "a user's $folder; #1" / ("deep " * 30) / "läb")
    before = machine_state()

    user.up()
    user.run("network", "red", "10.0.0.0/24")
    address = user.run("boot", "web", "--host", "host1").strip()
    user.run("boot", "db", "--host", "host2", "--network", "red")
    user.run("exec", "db", "--", "ping", "-c1", "-w10", address)
    url = user.shell('eval "$(quantum lab env)"; test -d "$QUANTUM_LAB"; echo "$QUANTUM_URL"')
    assert listening(user.processes()) == [url.strip().removeprefix("http://")]
    assert url.startswith("http://127.0.0.1:")
    assert machine_state() == before

    user.run("exec", "web", "--", "setsid", "--fork", "sh", "-c", "exec sleep inf >&- 2>&-")
    user.run("down")
    assert user.processes() == set()
    assert list(tmp_path.iterdir()) == []
    assert machine_state() == before
    assert "no lab" in user.run("down")
    assert "quantum lab up" in user.refused("status")

    assert [port["id"] for port in guest_ports(lab)] == [neighbour.port_id]
    assert neighbour.running


def test_after_a_crash_up_starts_afresh_and_down_spares_the_users_files(user):
    user.folder.mkdir()
    (user.folder / "notes.txt").write_text("mine")
    user.up("--hosts", "1")
    Lab.find(user.folder).management.holder.signal(signal.SIGKILL)
    wait_for(lambda: not user.processes(), "everything to end with the first process")
    assert "has ended" in user.refused("env")

    user.up("--hosts", "1")
    user.run("down")
    assert [path.name for path in user.folder.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("since", ["its id was reused", "a reboot", "nothing"])
def test_down_signals_only_the_very_process_that_it_recorded(user, since):
    folder = Folder(user.folder)
    boot = "earlier" if since == "a reboot" else boot_id()
    fields = {"hosts": 1, "switch": "ovs", "datapath": None, "url": "http://127.0.0.1:1"}
    fields |= {"vlans": True, "plugin": "basic_vlan", "network_hosts": (), "filters": True}
    folder.claim(Record(**fields, boot_id=boot, folders_made=folder.make()))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        stat = Path(f"/proc/{process.pid}/stat").read_text().split(" ")
        if since == "its id was reused":
            stat[21] = str(int(stat[21]) - 1)
        record = Lab.find(user.folder).management.holder.record
        record.parent.mkdir()
        record.write_text(" ".join(stat))
        user.run("down")
    assert process.returncode == (-signal.SIGKILL if since == "nothing" else 0)
    assert not user.folder.exists()


@pytest.mark.parametrize("name", ["lab.json", "places/precious"])
def test_what_only_looks_like_a_lab_is_left_alone(user, name):
    foreign = user.folder / name
    foreign.parent.mkdir(parents=True)
    foreign.write_text("{}")
    assert "not a lab's" in user.refused("up", *user.options)
    user.run("down")
    assert foreign.read_text() == "{}"
    assert len(list(user.folder.iterdir())) == 1


@pytest.mark.parametrize("program", ["server", "agent"])
def test_a_failed_up_shows_the_log_and_leaves_nothing(
    user, new_lab, monkeypatch, tmp_path, program
):
    monkeypatch.setenv("LAB_USER", user.env["LAB_USER"])
    with pytest.raises(LabError, match=rf"(?s)The {program}.*log ends with.*colour"):
        new_lab(hosts=1, **{f"{program}_config": {program: {"colour": "red"}}})
    assert user.processes() == set()
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_up_leaves_nothing(user):
    with user.popen("up", *user.options) as process:
        wait_for((user.folder / "places/server/server.log").exists, "the server to be started")
        process.terminate()
        assert process.wait(PATIENCE) == 1
    assert user.processes() == set()
    assert not user.folder.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--hosts", "0"], "1 to 200 hosts"),
        (["--plugin", "basic-vlan"], "Did you mean 'basic_vlan'?"),
        (["--network-hosts", "host1,host3"], "no host 'host3'"),
        (["--switch", "linuxbridge", "--datapath", "netdev"], "Only Open vSwitch"),
    ],
)
def test_an_impossible_lab_is_refused(user, words, message):
    assert message in user.refused("up", *words)
    assert not user.folder.exists()


def test_the_switch_is_the_first_that_the_kernel_can_run(monkeypatch):
    """No one kernel lacks each thing, so here the probes' answers are made up."""
    monkeypatch.setattr(kernel, "_no_vlans", lambda: None)
    monkeypatch.setattr(kernel, "_no_ovs_module", lambda: None)
    assert kernel.choose(None, None) == ("linuxbridge", None, True)
    assert kernel.choose("ovs", None) == ("ovs", "system", True)
    assert kernel.choose(None, "netdev") == ("ovs", "netdev", True)

    monkeypatch.setattr(kernel, "_no_vlans", lambda: "no 8021q")
    monkeypatch.setattr(kernel, "_no_ovs_module", lambda: "no module")
    assert kernel.choose(None, None) == ("ovs", "netdev", True)
    assert kernel.choose("linuxbridge", None) == ("linuxbridge", None, False)
    mend = "What works here: --switch linuxbridge, or --switch ovs --datapath netdev"
    with pytest.raises(LabError, match=f"no module.\n{mend}"):
        kernel.choose("ovs", "system")

    monkeypatch.setattr(kernel, "_no_taps", lambda: "no tun")
    assert kernel.choose(None, None) == ("linuxbridge", None, False)


def test_a_user_who_is_not_root_is_told_what_to_run(user):
    # The capability lets that user into the home folder that the checkout may be in.
    may_read = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    command = ["setpriv", "--reuid=65534", *may_read, QUANTUM, "lab", "up", "--hosts", "3"]
    result = subprocess.run(command, env=user.env, cwd="/", capture_output=True, text=True)
    assert result.returncode == 1
    again = result.stderr.splitlines()[-1].split()
    assert again[:2] == ["sudo", f"QUANTUM_LAB={user.folder}"]
    assert (Path("/", again[2]), again[3:]) == (QUANTUM, ["lab", "up", "--hosts", "3"])

import re
import socket
from pathlib import Path

import msgspec
import pytest

from quantum.config import Config
from quantum.errors import ConfigError
from quantum_agents.assembly import assemble
from quantum_agents.settings import AgentSettings
from quantum_agents.switches.ovs import OpenVSwitch

SAMPLE = Path(__file__).parents[2] / "etc/agent.conf"
GOOD = "[agent]\nserver = https://127.0.0.1:9696\ntoken = t\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[agent]\ntoken = t", "server: this is required"),
        ("[agent]\nserver = 127.0.0.1\ntoken = t", "must look like"),
        ("[agent]\nserver = http://127.0.0.1;http://127.0.0.2\ntoken = t", "Put commas between"),
        ("[agent]\nserver = http://127.0.0.1; http://127.0.0.2\ntoken = t", "Put commas between"),
        ("[agent]\nserver = http://127.0.0.1\ntoken =", "token must be one word"),
        ("[agent]\nserver = http://127.0.0.1, b:9696\ntoken = t", "'b:9696' must look like"),
        (GOOD + "switch =", "line 4.*switch must be one word, but is empty"),
        (GOOD + "host = a b", "host must be one word"),
        (GOOD + "switch = osv", "line 4.*No switch named 'osv'.*ovs"),
        (GOOD + "hypervisor = libvrit", "line 4.*No VIF driver named 'libvrit'.*libvirt"),
        (GOOD + "[libvirt]\ntimeout = soon", "line 5.*not a number"),
        (GOOD + "hypervisor = netns\n[libvirt]\ntimeout = 1", "'libvirt' is not in use"),
        (GOOD + "uplinks = eth1", "name:value"),
        (GOOD + "uplinks = a:eth1 b:eth2", "cannot be a device's name"),
        (GOOD + "uplinks = a:sixteen-letters-x", "1 to 15 characters"),
        (GOOD + "uplinks = a:eth1, b:eth1", "eth1 to two physical networks"),
        (GOOD + "ca_certificate = missing.pem", "Cannot load the certificate"),
        (GOOD + "[dhcp]\nlease_seconds = 60", "lease_seconds must be from 120"),
        (GOOD + "[dhcp]\nresolvers = dns.example.org", "line 5.*name server's address"),
        (GOOD + "[ovs]\nbridge = br0", "'ovs' is not in use"),
        (GOOD + "switch = ovs\n[ovs]\nbridge = ../x", "cannot be a device's name"),
        (GOOD + "switch = ovs\n[ovs]\ndatapath_type = dpdk", "datapath_type"),
        (GOOD + f"switch = ovs\n[ovs]\nrun_dir = /{'x' * 82}", "too long"),
    ],
)
def test_a_mistake_stops_start_up_and_is_named(tmp_path, text, message):
    (path := tmp_path / "agent.conf").write_text(text)
    with pytest.raises(ConfigError, match=message):
        assemble(path, print)


def test_the_sample_shows_every_setting():
    text = re.sub(r"(?m)^#(?=\w+ =|\[)", "", SAMPLE.read_text())
    for section, kind in {"agent": AgentSettings, "ovs": OpenVSwitch.Settings}.items():
        Config(text).section(section, kind)
        for field in msgspec.structs.fields(kind):
            assert f"\n{field.name} =" in text


def test_a_switch_and_a_driver_may_be_named_in_any_case():
    settings = Config(GOOD + "switch = OVS\nhypervisor = NetNS").section("agent", AgentSettings)
    assert (settings.switch, settings.hypervisor) == ("ovs", "netns")


def test_the_host_is_the_machines_name_unless_it_is_set():
    named = [Config(GOOD + more).section("agent", AgentSettings).host for more in ("", "host = a")]
    assert named == [socket.gethostname(), "a"]

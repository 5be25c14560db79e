import re
from importlib.resources import files
from pathlib import Path
from typing import Literal

import pytest

from quantum.config import Config
from quantum.errors import ConfigError
from quantum.model import Secret, Settings
from quantum.server.assembly import Assembly
from quantum.server.settings import ServerSettings, read_settings

CLEAN = "[part]\nnumber = 100\nnames = a, b\nuplinks = p1:eth1, p2:eth2\nmode = fast\nflag = true\n"


class Part(Settings, frozen=True):
    number: int = 0
    names: tuple[str, ...] = ()
    uplinks: dict[str, str] = {}  # noqa: RUF012
    mode: Literal["fast", "slow"] = "slow"
    flag: bool = False
    password: Secret | None = None
    path: Path | None = None
    text: str = ""


def read(tmp_path, content):
    (tmp_path / "q.conf").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Config.read(tmp_path / "q.conf").section("part", Part)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        b"# r\xe9seau\n" + CLEAN.encode(),
        CLEAN.replace("\n", "  # why\n; note\n\n"),
        CLEAN.replace("\n", "\n    "),
        CLEAN.replace(" = ", "=").replace(", ", ",").rstrip(),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace("part", " Part ").replace("number", "NUMBER").replace("fast", "Fast"),
        CLEAN.replace("a, b", '"a, b"').replace("100", "'100'").replace("true", "YES"),
        CLEAN.replace("a, b", "\"a\", 'b'"),
        CLEAN.replace("a, b", "\n  a, # first\n  b,").replace(", p2", "\n  p2"),
        CLEAN.replace("mode", "[part]\nmode"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == Part(
        100, ("a", "b"), {"p1": "eth1", "p2": "eth2"}, "fast", True
    )


@pytest.mark.parametrize(
    ("written", "password"),
    [("a#b%c(d)s", "a#b%c(d)s"), ("a # b; c", "a # b; c"), ("#a", "#a"), ('" a " # why', " a ")],
)
def test_a_password_stays_whole_and_out_of_sight(tmp_path, written, password):
    part = read(tmp_path, f"[part]\npassword = {written}\n")
    assert part.password == password
    assert password not in repr(part)


def test_a_path_is_relative_to_its_file(tmp_path):
    assert read(tmp_path, "[part]\npath = a/b").path == tmp_path / "a/b"


@pytest.mark.parametrize("indent", ["", "    "])
def test_a_certificate_can_be_pasted_in(tmp_path, indent):
    pem = ["-----BEGIN CERTIFICATE-----", "MIIB", "abc==", "-----END CERTIFICATE-----"] * 2
    lines = "\n".join(indent + line for line in pem)
    part = read(tmp_path, f"[part]\ntext =\n{lines}\nnumber = 1\n")
    assert (part.text.split("\n"), part.number) == (pem, 1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[part]\n\nnubmer = 1", r"q.conf, line 3: \[part\] nubmer: .*Did you mean 'number'"),
        ("[part]\nnumber = ten", "line 2: .*'ten' is not a whole number"),
        ("[part]\nflag = maybe", "line 2: .*neither true nor false"),
        ("[part]\nmode = fats", "line 2: .*Did you mean 'fast'"),
        ("[part]\nuplinks = eth1", "line 2: .*name:value"),
        ("[part]\nuplinks = p:a, p:b", "line 2: .*'p' is given twice"),
        ("[part]\nnumber = 1\nNumber = 2", "line 3: number is already set on line 2"),
        ("number = 1", "line 1: put number under"),
        ("[part]\npassword hunter2", r"line 2: expected `\[section\]` or `key = value`\.$"),
        ("[part]\npassword = a\n  oops", "line 2: .*one line"),
        ("[part]\ntext = -----BEGIN CERTIFICATE-----\nMIIB\nflag = on", "line 2: .*-----END"),
        (b"[part]\ntext = \xe9", "line 2: .*UTF-8"),
        (b"#" * (2**20 + 1), "over 1 MiB"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_mistake_names_its_line(tmp_path, content, words):
    with pytest.raises(ConfigError, match=words):
        read(tmp_path, content)


def assemble(text):
    config = Config(text)
    return Assembly(config, read_settings(config))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[sever]\n", r"line 1: \[sever\]: .*Did you mean 'server'"),
        ("[server]\n[basic-vlan]\nmtu = 1", "line 2: .*Did you mean 'basic_vlan'"),
        ("[server]\nplugins = tunnels\n[basic_vlan]\nmtu = 1400", "line 3: .*not in use"),
        ("[server]\n[dhcp]\nlease_seconds = 600", r"line 2: .*only the agent.*has \[agent\]"),
        ("[webhook]\nallowed_ports = 443", "line 1: .*Did you mean 'webhooks'"),
        ("[server]\nplugins =", "plugins is empty"),
        ("[server]\nplugins = basic_vlan, Basic_VLAN", "twice"),
        ("[server]\nlisten = 9696", "line 2: .*HOST:PORT"),
        ("[server]\nlisten = localhost:70000", "line 2: .*HOST:PORT"),
        ("[server]\npublic_url = example.org", "line 2: .*https://"),
        ("[server]\ntls_key = k", "go together"),
        ("[server]\ndatabase = mysql://u:hunter2@h/d", r"line 2: (?!.*hunter2).*only PostgreSQL"),
        ("[server]\ndatabase = sqlite://", "full path"),
        ("[basic_vlan]\nvlan_ranges = physnet1:100", "line 2: .*like physnet1:100:199"),
        ("[basic_vlan]\nvlan_ranges = physnet1,100,199", "line 2: .*like physnet1:100:199"),
        ("[basic_vlan]\nvlan_ranges = physnet1-100-199", "line 2: .*like physnet1:100:199"),
        ("[basic_vlan]\nvlan_ranges = 100-199", "line 2: .*like physnet1:100:199"),
        ("[basic_vlan]\nvlan_ranges = physnet1:0:5", "line 2: .*1 to 4094"),
        ("[basic_vlan]\nvlan_ranges = physnet1:9:5", "line 2: .*lower id first"),
        ("[basic_vlan]\nvlan_ranges = p:1:5, p:5:9", "line 2: .*p:1:5 overlaps p:5:9"),
        ("[basic_vlan]\n\nmtu = 5", "line 3: .*mtu must be"),
    ],
)
def test_a_bad_server_config_stops_start_up(text, words):
    with pytest.raises(ConfigError, match=words):
        assemble(text)


def test_one_file_can_serve_the_server_and_the_agent():
    text = "[server]\nlog_level = debug\n[agent]\nswitch = ovs\n[ovs]\nbridge = br0\n"
    text += "[dhcp]\nlease_seconds = 600\n[metadata]\naddress = off\n"
    text += "[webhooks]\nallowed_ports = 443\n"
    assert assemble(text).settings.log_level == "debug"
    Config(text).refuse_other_sections("agent", ["dhcp", "ovs"])


def test_the_sample_config_shows_every_setting_and_is_valid():
    sample = files("quantum_etc").joinpath("server.conf").read_text()
    assert assemble(sample).settings == ServerSettings()
    live = "\n".join(
        line.removeprefix("#") if re.match(r"#[\w[]", line) else line for line in sample.split("\n")
    )
    plugins = "= basic_vlan, vxlan, flat, cluster, flat_dhcp, project_vlan"
    assemble(live.replace("= basic_vlan", plugins).replace("listeners =", "listeners = nova"))
    assert all(f"\n{name} =" in live for name in ServerSettings.__struct_fields__)

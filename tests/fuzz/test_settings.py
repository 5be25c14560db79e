"""What operators and users write: config files, options, keys and certificates."""

import io
from functools import cache

import click
import msgspec
import pytest
from hypothesis import strategies as st

from quantum import certificates, failover, loader
from quantum.cli import host, plug, token
from quantum.client import Client
from quantum.config import Config
from quantum.core.metadata.settings import MetadataSettings
from quantum.core.webhooks.settings import WebhookSettings
from quantum.db import engines
from quantum.errors import ConfigError
from quantum.model import tokens
from quantum.model.quotas import QuotaSettings
from quantum.server.settings import ServerSettings
from quantum_agents.dhcp.settings import DhcpSettings
from quantum_agents.settings import AgentSettings
from tests.support.fuzzing import AWKWARD, fuzz, mutated, only

FILE = """\
# A comment
[server]
listen = [::1]:9696  ; another
plugins = "basic_vlan",
    vxlan
[agent]
ca_certificate =
  -----BEGIN CERTIFICATE-----
  AAAA
  -----END CERTIFICATE-----
"""
URL = "https://q.example.org:9696/v2.0"
VALUES = (
    *("true", "30", "0.5", "debug", "/var/lib/q", "~/q", "example.internal", "eth0", URL),
    *("127.0.0.1:9696", "physnet1:100:199, physnet2", "physnet1:eth1, public:eth2", "1:1000"),
    *("10.0.0.0/8", "fd00::/64", "192.0.2.1", "fe80::1%eth0", "192.0.2.10-192.0.2.20", "public"),
)
OWN = {
    "server": ServerSettings,
    "metadata": MetadataSettings,
    "quotas": QuotaSettings,
    "webhooks": WebhookSettings,
    "agent": AgentSettings,
    "dhcp": DhcpSettings,
}
GROUPS = (loader.PLUGINS, loader.LISTENERS, loader.SWITCHES, loader.VIF_DRIVERS)
LOGIN = {"url": "https://h.example.org", "username": "u", "password": "p"}
NEEDED = {
    "agent": {"server": URL, "token": "t"},
    "esx": LOGIN | {"switches": "physnet1:vSwitch0"},
    "xenapi": LOGIN | {"devices": "physnet1:eth1"},
    "nova": {"auth_url": URL, "username": "u", "password": "p"},
    "flat_dhcp": {"flat_interface": "eth1", "fixed_range": "10.0.0.0/8"},
}


@cache
def sections():
    found = dict(OWN)
    for entry in (entry for group in GROUPS for entry in loader.installed(group).values()):
        if entry.value.startswith(("quantum_plugins", "quantum_agents", "quantum_vif_drivers")):
            found[entry.name] = entry.load().Settings
    return found


@cache
def keys():
    return [
        (name, f.name) for name, kind in sections().items() for f in msgspec.structs.fields(kind)
    ]


def read(section, values):
    lines = [f"{key} = {value}" for key, value in (NEEDED.get(section, {}) | values).items()]
    return Config("\n".join([f"[{section}]", *lines])).section(section, sections()[section])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


@fuzz(raw=mutated(FILE.encode(), FILE.encode("utf-16")))
def test_a_config_file(file, raw):
    file.write_bytes(raw)
    with only(ConfigError):
        config = Config.read(file)
        config.peek("agent", "ca_certificate")
        config.section("server", ServerSettings)


def test_each_setting_with_each_awkward_value():
    for section in sections():
        read(section, {})
    for section, key in keys():
        for value in ("~nobody-at-all/", "9" * 400, "\u0663", "http://[", "a:b:\xb2", "::%/"):
            with only(ConfigError):
                read(section, {key: value})


@fuzz(st.data(), mutated(*VALUES) | st.sampled_from(AWKWARD), examples=200)
def test_any_setting(data, value):
    section, key = data.draw(st.sampled_from(keys()))
    with only(ConfigError):
        read(section, {key: value})


@fuzz(mutated("postgresql://u:p%40@h:5432/d?sslmode=require", "sqlite:////var/lib/q.db"))
def test_a_databases_url(text):
    with only(ValueError):
        engines.parse_url(text)


@fuzz(mutated("http://q.example.org:9696/v2.0, http://[::1]:9696"))
def test_servers_urls(text):
    with only(ConfigError):
        Client(text, "token").close()  # It connects to nothing until it is asked.


@fuzz(mutated("90s", "physnet1:eth1", f"qt_{'a' * 32}_{'b' * 48}"))
def test_options_and_tokens(text):
    with only(click.BadParameter):
        token._seconds(None, None, text)
    with only(click.BadParameter):
        host._uplinks(None, None, (text,))
    with only():
        tokens.id_of(text), tokens.masked(text)


@fuzz(mutated(b"# mine\nssh-ed25519 AAAAC3 me@home\r\n", "ssh-rsa AAAA".encode("utf-16")))
def test_a_file_of_ssh_keys(raw):
    (opened := io.BytesIO(raw)).name = "id.pub"
    with only(click.ClickException):
        assert all(plug.keys_in(opened))


@fuzz(name=mutated("q.example.org", "fd00::1"), examples=30)
def test_a_certificates_names(file, name):
    with only(ConfigError):
        file.write_bytes(certificates.create([name], 1)[0])
        assert len(certificates.names_in(file)) == 1


@fuzz(st.integers(300, 599), mutated(b'{"NeutronError": {"type": "PortInUse", "message": "m"}}'))
def test_a_servers_refusal(status, raw):
    with only():
        assert failover._refusal(status, raw).status == status

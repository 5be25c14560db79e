"""`auth = keystone` with no Keystone that answers. tests/compat has the checks with a real one."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import quantum.server
from quantum.api.keystone import Identity
from quantum.config import Config
from quantum.errors import ConfigError
from quantum.server.assembly import Assembly
from quantum.server.settings import read_settings
from tests.support.servers import Cloud

CONFIG = """\
[server]
auth = keystone
[keystone_authtoken]
auth_type = password
auth_url = http://127.0.0.1:1/v3
username = quantum
password = a#b
project_name = service
user_domain_name = Default
project_domain_name = Default
"""


def assemble(text):
    config = Config(text)
    return Assembly(config, read_settings(config))


def test_hosts_are_served_while_keystone_hangs_and_its_users_then_get_503(tmp_path):
    with ExitStack() as stack:
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        silent.settimeout(30)
        config = CONFIG.replace(":1/", f":{silent.getsockname()[1]}/")
        config += "http_request_max_retries = 0\nhttp_connect_timeout = 60\n"
        cloud = stack.enter_context(Cloud(tmp_path, config))
        pool = stack.enter_context(ThreadPoolExecutor(12))
        asks = [pool.submit(cloud.http, "GET", "/v2.0/ports", token=f"t{n}") for n in range(12)]
        with silent.accept()[0], silent:
            port = cloud.port(cloud.network(), (host := cloud.host("host1")).name)
            host.sync()
            assert cloud.api.get("port", port["id"])["status"] == "ACTIVE"
            assert not any(ask.done() for ask in asks)
        assert {ask.result().error for ask in asks} == {(503, "ServiceUnavailable")}
        assert cloud.http("GET", "/", token="t").status == 200
        claims = {"X-Identity-Status": "Confirmed", "X-Roles": "admin", "X-Project-Id": "admin"}
        assert cloud.http("GET", "/v2.0/ports", token="", headers=claims).status == 401


def test_users_of_one_project_do_not_get_each_others_stored_answers(tmp_path, monkeypatch):
    monkeypatch.setattr("quantum.server.authtoken._validate", lambda *_: Identity("red", ["admin"]))
    body, key = {"token": {"role": "member", "project_id": "red"}}, {"Idempotency-Key": "1"}
    with Cloud(tmp_path, CONFIG) as cloud:
        first, repeat, other = (
            cloud.http("POST", "/v2.0/tokens", body, token=user, headers=key).body["token"]
            for user in ("one", "one", "two")
        )
    assert first["secret"] == repeat["secret"] != other["secret"]


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """Keystone's token is the name of a role, on the project blue."""
    monkeypatch.setattr(
        "quantum.server.authtoken._validate",
        lambda _, environ: Identity("blue", [environ["HTTP_X_AUTH_TOKEN"]]),
    )
    with Cloud(tmp_path, CONFIG) as cloud:
        yield cloud


def test_a_service_has_guests_ports_and_not_those_of_routers_or_their_hosts(cloud):
    network, router = cloud.network("10.0.0.0/24", project_id="red"), cloud.api.create("router")
    subnet = {"subnet_id": network["subnets"][0]}
    joined = cloud.http("PUT", f"/v2.0/routers/{router['id']}/add_router_interface", subnet)
    interface, guest = joined.body["port_id"], cloud.port(network, project_id="red")["id"]
    dhcp = {"device_owner": "network:dhcp"}
    expected = [
        (403, "PUT", f"ports/{interface}", {"port": {"admin_state_up": False}}),
        (403, "DELETE", f"ports/{interface}", None),
        (403, "POST", "ports", {"port": {"network_id": network["id"], **dhcp}}),
        (403, "PUT", f"ports/{guest}", {"port": dhcp}),
        (403, "GET", f"routers/{router['id']}/l3-agents", None),
        (403, "GET", f"networks/{network['id']}/dhcp-agents", None),
        (200, "GET", f"routers/{router['id']}.json", None),
        (200, "GET", "quotas/red/details", None),
        (200, "GET", f"ports/{interface}", None),
        (200, "PUT", f"ports/{guest}", {"port": {"device_owner": "compute:nova"}}),
        (204, "DELETE", f"ports/{guest}", None),
    ]
    assert expected == [
        (cloud.http(method, f"/v2.0/{path}", body, token="service").status, method, path, body)
        for _, method, path, body in expected
    ]


def test_only_keystones_members_can_ask_whether_an_instance_is_on_one_host(cloud):
    network = cloud.network(project_id="blue")
    for name, owner in (("novas", "compute:nova"), ("ours", "compute:quantum")):
        cloud.port(network, "host1", project_id="blue", device_id=name, device_owner=owner)

    def found(query, token="member"):
        answer = cloud.http("GET", f"/v2.0/ports?{query}", token=token)
        return len(answer.body["ports"]) if answer.status == 200 else answer.error[0]

    assert found("device_id=novas&tenant_id=blue&binding:host_id=host1") == 1
    assert found("device_id=novas&binding:host_id=host2") == 0
    assert found("device_id=ours&binding:host_id=host1") == 0
    assert found("binding:host_id=host1") == 403
    assert found("device_id=novas&binding:host_id=host1&binding:host_id=host2") == 403
    assert found("device_id=novas&binding:host_id=host1", cloud.token("blue")) == 403
    assert found("binding:host_id=host1&binding:host_id=host2", "service") == 2


def test_a_section_as_other_services_have_it_is_accepted(caplog):
    more = "www_authenticate_uri = https://a.example\nmemcache_servers = 127.0.0.1:1, 127.0.0.1:2\n"
    more += "service_token_roles_required = True\nregion_name = One\n"
    assemble((CONFIG + more).replace("= password", "= Password  # usual").replace("\n", "\r\n"))
    assemble(CONFIG.replace("domain_name = Default", "domain_id = default"))
    assemble(CONFIG.replace("username", "user_id").replace("user_domain_name", "#"))
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CONFIG + "pasword = x", "line 11.*no such setting.*password"),
        (CONFIG + "token_cache_time = soon", "line 11.*not a whole number"),
        (CONFIG + "interface = inner", "line 11.*internal"),
        (CONFIG + "cafile = absent.pem", "line 11.*there is no file"),
        (CONFIG + "delay_auth_decision = true", "line 11.*does not support"),
        (CONFIG + "cache_security_strategy = MAC", "cache_secret_key"),
        (CONFIG.replace("= password", "= pasword"), "line 4.*password"),
        (CONFIG.replace("http://", ""), "line 5.*Keystone's URL"),
        (CONFIG.replace("auth_url", "www_authenticate_uri"), "auth_url"),
        (CONFIG.replace("auth = keystone", ""), "not in use.*Set `auth = keystone`"),
        (CONFIG.replace("= password", "= v3kerberos"), "line 4.*needs an extra"),
        (CONFIG.replace("= quantum", "="), "line 6.*username: this is required"),
        (CONFIG.replace("password = a#b", ""), "password: this is required"),
        (CONFIG.replace("user_domain_name", "#"), "Add `user_domain_name = Default`"),
        (CONFIG.replace("project_domain_name", "#"), "Add `project_domain_name = Default`"),
        ("[server]\nauth = keystone", "auth_type: this is required"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_faulty_section_stops_start_up(text, words):
    with pytest.raises(ConfigError, match=words):
        assemble(text)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "keystonemiddleware", None)
    monkeypatch.delitem(sys.modules, "quantum.server.authtoken", raising=False)
    monkeypatch.delattr(quantum.server, "authtoken", raising=False)
    with pytest.raises(ConfigError, match=r"line 2.*quantum-net\[keystone\]"):
        assemble(CONFIG)

"""Quantum behind a real Keystone: what its tokens may do, and then Tempest's network tests."""

import configparser
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from keystoneauth1.identity import v3
from keystoneauth1.session import Session

from tests.support.servers import Cloud, ServerProcess, call

FILES = Path(__file__).with_name("tempest")
SCRIPT = Path(__file__).parents[2] / "scripts/tempest.sh"

pytestmark = pytest.mark.timeout(1500)


def tempest(*arguments):
    return subprocess.run(
        [SCRIPT, *arguments], env={**os.environ, "VENV": sys.prefix}, capture_output=True, text=True
    )


class Keystone:
    def __init__(self, folder, section):
        self.folder, self.section = folder, section
        parsed = configparser.ConfigParser()
        parsed.read_string(section)
        self.url, self._password = (
            parsed["keystone_authtoken"][key] for key in ("auth_url", "password")
        )
        self.admin = self.sign_in("admin", project_name="admin", project_domain_id="default")

    def sign_in(self, user, **scope):
        names = {"username": user, "password": self._password, "user_domain_id": "default"}
        return Session(v3.Password(self.url, **names, **scope))

    def user(self, *roles):
        """Signed in to a new project, on which it has these roles."""
        name = uuid.uuid4().hex
        project, user = (
            self._make("project", name),
            self._make("user", name, password=self._password),
        )
        for role in roles:
            known = self.admin.get(f"{self.url}/roles?name={role}").json()["roles"]
            role_id = known[0]["id"] if known else self._make("role", role)
            self.admin.put(f"{self.url}/projects/{project}/users/{user}/roles/{role_id}")
        return self.sign_in(name, project_id=project)

    def _make(self, kind, name, **more):
        made = self.admin.post(f"{self.url}/{kind}s", json={kind: {"name": name, **more}})
        return made.json()[kind]["id"]


@pytest.fixture(scope="module")
def keystone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tempest")
    started = tempest("keystone", folder)
    assert started.returncode == 0, started.stderr
    try:
        yield Keystone(folder, started.stdout)
    finally:
        tempest("stop", folder)


@pytest.fixture(scope="module")
def cloud(tmp_path_factory, keystone):
    config = f"[server]\nauth = keystone\n{keystone.section}token_cache_time = -1\n"
    with Cloud(tmp_path_factory.mktemp("state"), config) as cloud:
        yield cloud


def test_roles_and_project_come_from_keystone_and_never_from_headers(keystone, cloud):
    member, others = keystone.user("member"), cloud.network(project_id="other")
    claims = {"X-Roles": "admin", "X-Role": "admin", "X-Identity-Status": "Confirmed"}
    claims |= {"X-Project-Id": "other", "X-Tenant-Id": "other", "X-Service-Roles": "service"}

    def http(token, method, path, body=None):
        return cloud.http(method, f"/v2.0/{path}", body, token=token, headers=claims)

    made = http(member.get_token(), "POST", "networks", {"network": {}}).body["network"]
    assert made["project_id"] == member.get_project_id()
    assert http(member.get_token(), "GET", f"networks/{others['id']}").status == 404
    assert http(member.get_token(), "GET", "tokens").status == 403
    assert http(keystone.admin.get_token(), "GET", f"networks/{others['id']}").status == 200
    reader = keystone.user("reader").get_token()
    assert http(reader, "GET", "networks").status == 200
    assert http(reader, "POST", "networks", {"network": {}}).status == 403
    for token in ("", "gAAAAunknown", "qt_unknown", "caf\xe9"):
        refused = http(token, "GET", "networks")
        assert refused.error == (401, "HTTPUnauthorized")
        assert refused.headers["WWW-Authenticate"] == f'Keystone uri="{keystone.url}"'


def test_a_token_with_no_project_or_no_known_role_is_told_so(keystone, cloud):
    for session, words in [
        (keystone.sign_in("admin", unscoped=True), "not scoped to a project"),
        (keystone.sign_in("admin", system_scope="all"), "not scoped to a project"),
        (keystone.user("gardener"), "none of the roles"),
    ]:
        refused = cloud.http("GET", "/v2.0/networks", token=session.get_token())
        assert (refused.status, words in refused.message) == (403, True)


def test_a_revoked_token_is_refused(keystone, cloud):
    token = keystone.user("member").get_token()
    assert cloud.http("GET", "/v2.0/ports", token=token).status == 200
    keystone.admin.delete(f"{keystone.url}/auth/tokens", headers={"X-Subject-Token": token})
    assert cloud.http("GET", "/v2.0/ports", token=token).status == 401


def test_a_service_binds_any_projects_port_and_waits_for_it(keystone, cloud):
    token, host = keystone.user("service").get_token(), cloud.host("host1")
    network = cloud.network(project_id="blue")
    path = f"/v2.0/ports/{cloud.port(network, project_id='blue')['id']}"
    binding = {"port": {"binding:host_id": "host1", "device_id": "guest", "dns_name": "web"}}
    assert cloud.http("PUT", path, binding, token=token).body["port"]["binding:vif_type"] == "tap"
    with ThreadPoolExecutor() as pool:
        assert cloud.http("GET", f"{path}?wait_for=active&timeout=0.2", token=token).status != 401
        waiting = pool.submit(cloud.http, "GET", f"{path}?wait_for=active", token=token)
        cloud.wait_for(lambda: host.sync() or waiting.done(), "the parked request's answer")
    assert waiting.result().body["port"]["status"] == "ACTIVE"

    assert cloud.http("GET", f"/v2.0/networks/{network['id']}", token=token).status == 200
    for request in [
        ("DELETE", f"/v2.0/networks/{network['id']}"),
        ("POST", "/v2.0/tokens", {"token": {"role": "admin", "project_id": "blue"}}),
        ("GET", "/v2.0/tokens"),
        ("GET", "/v2.0/hosts/host1/state"),
    ]:
        assert cloud.http(*request, token=token).status == 403


def test_a_service_user_that_keystone_refuses_gives_503(keystone, tmp_path):
    section = keystone.section.replace("\npassword = ", "\npassword = wrong")
    with Cloud(tmp_path, f"[server]\nauth = keystone\n{section}") as cloud:
        token = keystone.admin.get_token()
        assert call(cloud.api.url, token, "GET", "/v2.0/ports").error == (503, "ServiceUnavailable")


def test_tempest_passes_all_that_it_passes_against_neutron(keystone, tmp_path):
    config = (FILES / "server.conf").read_text() + keystone.section
    with ServerProcess(tmp_path, config) as server:
        done = tempest("run", keystone.folder, server.url)
    results = keystone.folder / "results"
    assert (results / "failures.log").exists(), done.stderr
    assert done.returncode == 0, done.stdout + (results / "failures.log").read_text()
    passed = set((results / "passed.txt").read_text().split())
    assert set((FILES / "neutron-passes.txt").read_text().split()) - passed == set()
    assert "Traceback" not in server.log.read_text()

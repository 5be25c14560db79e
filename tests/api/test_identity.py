"""Identity v3 over Quantum's own tokens. tests/compat has the real clients."""

import pytest
import yaml

from quantum.model.tokens import id_of
from tests.support.servers import Cloud

TOKENS = "/identity/v3/auth/tokens"


def sign_in(cloud, secret, scope=None):
    auth = {"identity": {"methods": ["token"], "token": {"id": secret}}, "scope": scope}
    return cloud.http("POST", TOKENS, {"auth": auth}, token="")


def names(cloud, query="", token=None):
    found = cloud.http("GET", f"/identity/v3/projects?{query}", token=token).body["projects"]
    return [project["id"] for project in found]


def test_discovery_needs_no_token(common):
    (listed,) = common.http("GET", "/identity", token="").body["versions"]["values"]
    path = listed["links"][0]["href"].removeprefix(common.api.url)
    assert common.http("GET", path, token="").body == {"version": listed}


def test_signing_in_hands_back_the_same_token_with_a_catalogue(common):
    made = common.api.create("token", role="reader", project_id="blue", expires_in=3600)
    secret, before = made["secret"], common.api.list("token")
    answer = sign_in(common, secret)
    token = answer.body["token"]
    assert (answer.status, answer.headers["X-Subject-Token"]) == (201, secret)
    assert (token["project"]["id"], token["expires_at"]) == ("blue", made["expires_at"])
    assert [role["name"] for role in token["roles"]] == ["reader"]
    assert {each["type"]: each["endpoints"][0]["url"] for each in token["catalog"]} == {
        "network": common.api.url,
        "identity": f"{common.api.url}/identity/v3/",
    }
    assert common.api.list("token") == before
    again = common.http("GET", TOKENS, token=secret, headers={"X-Subject-Token": secret})
    assert (again.body, again.headers["X-Subject-Token"]) == (answer.body, secret)

    common.api.delete("token", id_of(secret))
    for unknown in (secret, "", "\0"):
        refused = sign_in(common, unknown)
        assert (refused.body["error"]["code"], refused.headers["X-Subject-Token"]) == (401, None)


def test_a_token_takes_no_scope_but_its_own(common):
    own = [{"id": "blue"}, {"name": "blue", "domain": {"name": "Default"}}]
    foreign = [{"id": "red"}, {"id": "blue", "name": "red"}, {"id": "blue", "domain": {"id": "x"}}]
    others = [{"system": {"all": True}}, {"domain": {"id": "other"}}, {"project": {}}, "all"]
    for role in ("member", "admin"):
        secret = common.token("blue", role)
        assert {sign_in(common, secret, {"project": each}).status for each in own} == {201}
        whole = sign_in(common, secret, {"domain": {"id": "default"}}).body
        assert whole == sign_in(common, secret).body
        for scope in (*others, *({"project": each} for each in foreign)):
            assert sign_in(common, secret, scope).status == 401, scope
        others_token = {"X-Subject-Token": common.admin_token}
        assert common.http("GET", TOKENS, token=secret, headers=others_token).status == 403


def test_a_hosts_token_has_no_project(common):
    secret = common.token(role="compute", hosts=["h"])
    assert "project" not in sign_in(common, secret).body["token"]
    assert sign_in(common, secret, {"project": {"id": ""}}).status == 401
    assert common.http("GET", "/identity/v3/projects", token=secret).status == 403


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"auth": {"identity": {"methods": ["password"]}}}, 401, "v3token"),
        ({"auth": {"identity": {"methods": ["token"]}}}, 401, "v3token"),
        ({"auth": {"identity": {"methods": ["token"], "token": {"id": None}}}}, 400, "token.id"),
        ({"auth": {"identity": {"methods": ["x" * 20000]}}}, 400, "16 KiB"),
        (b'{"x":' + b"[" * 16000, 400, "invalid data"),
        (b'{"auth": {"scope": "\xff"}}', 400, "invalid data"),
        (b"", 400, "invalid data"),
    ],
    ids=["password", "no token", "null", "long", "deep", "not UTF-8", "empty"],
)
def test_a_bad_sign_in_is_explained_whatever_the_header_holds(common, body, status, words):
    answer = common.http("POST", TOKENS, body)
    assert (answer.status, words in answer.body["error"]["message"]) == (status, True)


def test_an_admin_lists_the_projects_in_use_and_finds_any(common):
    common.network(project_id="z.owner")
    common.token("z.holder")
    assert "admin" in names(common)
    assert names(common, "marker=z") == ["z.holder", "z.owner"]
    assert names(common, "marker=z&limit=1&domain_id=default") == ["z.holder"]
    assert names(common, "enabled=false") == names(common, "domain_id=other") == []
    assert names(common, "name=a/b&enabled=true&is_domain=false") == ["a/b"]
    assert common.http("GET", "/identity/v3/projects/n.ew").body["project"]["name"] == "n.ew"
    for query in ("tags=a", "limit=x", "name=" + "x" * 256):
        assert common.http("GET", f"/identity/v3/projects?{query}").status == 400


def test_a_member_learns_of_no_other_project(common):
    secret = common.token("green")
    assert names(common, token=secret) == names(common, "name=green", secret) == ["green"]
    for path in ("/admin", "/unused", "?name=admin"):
        assert common.http("GET", f"/identity/v3/projects{path}", token=secret).status == 403
    for path in ("projects", "projects/green", "domains", "domains/default", "auth/tokens"):
        assert common.http("GET", f"/identity/v3/{path}", token="").status == 401


def test_the_rest_of_identity_is_refused_with_what_to_do(common):
    for method, path in (("POST", "projects"), ("GET", "users/a/b")):
        answer = common.http(method, f"/identity/v3/{path}")
        assert (answer.status, "quantum token" in answer.body["error"]["message"]) == (404, True)


def test_a_refused_deletion_does_not_pass_for_one_already_done(common):
    for path in ("auth/tokens", "projects/blue", "domains/default", "users/a"):
        answer = common.http("DELETE", f"/identity/v3/{path}")
        assert (answer.status, "quantum token" in answer.body["error"]["message"]) == (403, True)


def test_signing_in_at_the_wrong_url_gives_the_right_one(common):
    for path in ("/auth/tokens", "/v3/auth/tokens"):
        said = common.http("POST", path, {}, token="").body["error"]["message"]
        assert said.endswith(f"auth_url to {common.api.url}/identity/v3.")


def test_beside_keystone_it_is_off_and_says_so(tmp_path):
    section = "[keystone_authtoken]\nauth_type = v3token\ntoken = x\nauth_url = http://127.0.0.1:1"
    with Cloud(tmp_path, f"[server]\nauth = keystone\n{section}") as cloud:
        answer = sign_in(cloud, cloud.admin_token)
        assert (answer.status, "auth = keystone" in answer.body["error"]["message"]) == (404, True)
        written = yaml.safe_load((tmp_path / "clouds.yaml").read_text())["clouds"]["quantum"]
        assert written["auth"] == {"endpoint": cloud.api.url, "token": cloud.admin_token}

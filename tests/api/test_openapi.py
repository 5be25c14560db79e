"""The OpenAPI document. tests/compat has an outside validator, and schemathesis."""

from unittest import mock

import pytest

from quantum.api import app, openapi
from quantum.core.service import RESOURCES
from tests.support.servers import Cloud


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    config = "[server]\nplugins = basic_vlan, cluster, Tunnels\n"
    with (
        mock.patch.object(app, "_mapper", wraps=app._mapper) as mapper,
        Cloud(tmp_path_factory.mktemp("site"), config) as cloud,
    ):
        cloud.endpoints = mapper.call_args.args[0]
        yield cloud


@pytest.fixture(scope="module")
def document(site):
    answer = site.http("GET", "/v2.0/openapi.json", token="")
    assert answer.status == 200
    return answer.body


def operations(document):
    return {
        (m.upper(), path): op for path, ops in document["paths"].items() for m, op in ops.items()
    }


def test_every_route_is_described(site, document):
    served = {
        (each.method, openapi.template(each.path))
        for each in site.endpoints
        if each.path.startswith("/v2.0")
    }
    described = operations(document)
    lacking = sorted(served - described.keys())
    assert not lacking, "give these an About: see quantum/api/about.py"
    assert len({each["operationId"] for each in described.values()}) == len(described)
    assert document["servers"] == [{"url": site.api.url}]


def test_every_field_has_a_type(document):
    for name, schema in document["components"]["schemas"].items():
        for key, each in schema.get("properties", {}).items():
            assert each.keys() & {"type", "anyOf", "$ref", "enum"}, f"{name}.{key}"


def test_a_resource_is_described_as_it_is_declared(site, document):
    schemas = document["components"]["schemas"]
    new, changes = schemas["PortCreate"], schemas["PortUpdate"]
    assert new["required"] == ["network_id"]
    assert "network_id" not in changes["properties"]
    assert "status" not in new["properties"] | changes["properties"]
    assert new["properties"]["admin_state_up"] == {"type": "boolean", "default": True}
    assert new["properties"]["name"]["maxLength"] == 255
    assert "admin" in new["properties"]["binding:host_id"]["description"]
    assert schemas["Port"]["properties"].keys() == site.port(site.network()).keys()


def test_a_list_takes_each_sort_key_that_is_described(site, document):
    for resource in RESOURCES:
        path = f"/v2.0/{resource.collection.replace('_', '-')}"
        parameters = {p["name"]: p["schema"] for p in document["paths"][path]["get"]["parameters"]}
        keys = parameters["sort_key"]["items"]["enum"]
        assert {"id", *keys} <= parameters.keys()
        query = "&".join(f"sort_key={key}&sort_dir=asc" for key in keys)
        assert site.http("GET", f"{path}?{query}").status == 200


def test_only_what_is_described_as_public_needs_no_token(site, document):
    for (method, path), operation in operations(document).items():
        answer = site.http(method, path.replace("{", "").replace("}", ""), token="")
        assert (answer.status != 401) == (operation.get("security") == []), (method, path)
        assert str(answer.status) in operation["responses"]


def test_a_plugins_routes_are_there_while_it_is_enabled(document, tmp_path):
    put = document["paths"]["/v2.0/clusters/{name}"]["put"]
    assert put["description"] == "Roles: admin."
    body = put["requestBody"]["content"]["application/json"]["schema"]
    assert "cluster" in document["components"]["schemas"][body["$ref"].split("/")[-1]]["properties"]
    unsaid = document["paths"]["/v2.0/kits"]["post"]
    assert unsaid["summary"] == "A network with a subnet."
    assert unsaid["responses"]["201"]["content"]["application/json"]["schema"] == {}
    with Cloud(tmp_path) as plain:
        assert "/v2.0/clusters" not in plain.http("GET", "/v2.0/openapi.json").body["paths"]

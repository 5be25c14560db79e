def test_the_root_leads_to_the_resources(common):
    url = common.api.url
    assert common.http("GET", "/").body == {
        "versions": [
            {"id": "v2.0", "status": "CURRENT", "links": [{"rel": "self", "href": f"{url}/v2.0/"}]}
        ]
    }
    for path in ("/v2.0", "/v2.0/"):
        resources = common.http("GET", path).body["resources"]
        assert {"network", "subnet", "port"} < {resource["name"] for resource in resources}
    for resource in resources:
        href = resource["links"][0]["href"].removeprefix(url)
        assert resource["collection"] in common.http("GET", href).body


def test_each_extension_can_be_shown(common):
    extensions = common.api.list("extension")
    assert {"provider", "binding", "agent"} < {extension["alias"] for extension in extensions}
    for extension in extensions:
        assert set(extension) == {"alias", "name", "description", "updated", "links"}
        assert common.api.get("extension", extension["alias"]) == extension


def test_the_service_providers_are_the_modes_of_routers(common):
    assert [each["name"] for each in common.api.list("service_provider")] == [
        "dvr",
        "ha",
        "single_node",
    ]
    assert common.api.list("service_provider", default=True, fields="name") == [{"name": "dvr"}]
    assert common.http("GET", "/v2.0/service-providers?colour=red").status == 400


def test_each_request_has_an_id_of_its_own(common):
    ids = {common.http("HEAD", "/").headers["x-openstack-request-id"] for _ in range(3)}
    assert len(ids) == 3

"""Go's clients refuse a whole reply over one time that has no zone."""

import re

import pytest

from quantum.core.service import RESOURCES
from tests.support.protocol import linux_host
from tests.support.routing import new_floating, new_router, public


@pytest.fixture
def config():
    return "[webhooks]\nallowed_addresses = 127.0.0.1\n"


def times(value, path):
    """Each time at any depth, with the keys that lead to it."""
    if isinstance(value, list):
        for item in value:
            yield from times(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key.endswith("_at") and item is not None:
                yield f"{path}.{key}", item
            yield from times(item, f"{path}.{key}")


def test_every_time_of_every_resource_has_one_form(cloud):
    api, outside, network = cloud.api, public(cloud), cloud.network("10.0.0.0/24")
    linux_host(cloud, "host1")
    new_router(api, outside, network)
    port = api.update("port", cloud.port(network, "host1")["id"], name="changed")
    new_floating(api, outside, port)
    api.create("subnetpool", prefixes=["10.8.0.0/16"])
    api.create("webhook", url="http://127.0.0.1:9/", events=["router.deleted"])
    cloud.http(
        "POST",
        "/v2.0/vifs?timeout=0",
        {"vif": {"instance": "vm", "host": "host1", "network_id": network["id"]}},
    )

    found = [each for kind in RESOURCES for each in times(api.list(kind.name), kind.name)]
    stamped = {f"{kind.name}.created_at" for kind in RESOURCES if "created_at" in kind.by_name}
    assert stamped | {"security_group.security_group_rules.updated_at"} <= dict(found).keys()
    form = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")
    assert {path: text for path, text in found if not form.fullmatch(text)} == {}

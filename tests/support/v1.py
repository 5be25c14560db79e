"""Raw requests to the v1 API."""

import http.client
import json
from typing import Any, NamedTuple
from urllib.parse import urlsplit


class Answer(NamedTuple):
    status: int
    body: Any
    """Parsed if it is JSON, and otherwise its text."""

    @property
    def fault(self):
        """v1.1's type, or v1.0's key."""
        ((key, fault),) = self.body.items()
        return self.status, fault.get("type", key)


class Tenant:
    def __init__(self, url, token, name, version="v1.1"):
        self.url, self.token, self.name, self.version = url, token, name, version

    @classmethod
    def member(cls, api, name, version="v1.1", role="member"):
        token = api.create("token", project_id=name, role=role)["secret"]
        return cls(api.url, token, name, version)

    def __call__(self, method, path, body=None, **headers):
        headers = {"X-Auth-Token": self.token, **headers}
        sent = json.dumps(body) if isinstance(body, dict | list) else body
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        try:
            connection.request(method, f"/{self.version}/tenants/{self.name}{path}", sent, headers)
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        is_json = response.headers["content-type"] == "application/json"
        return Answer(response.status, json.loads(text) if is_json else text)

    def network(self, name="web"):
        """A new network's path."""
        made = self("POST", "/networks", {"network": {"name": name}})
        return f"/networks/{made.body['network']['id']}"

    def port(self, network, state="ACTIVE"):
        """A new port's path."""
        made = self("POST", f"{network}/ports", {"port": {"state": state}})
        return f"{network}/ports/{made.body['port']['id']}"

    def plug(self, port, interface):
        return self("PUT", f"{port}/attachment", {"attachment": {"id": interface}})

    def unplug(self, port):
        assert self("DELETE", f"{port}/attachment").status == 204


def id_of(path):
    return path.rpartition("/")[2]

"""A stand-in for Keystone and for Nova's events API, which checks what Nova's schema checks."""

import json
import secrets
import uuid

from tests.support.standins import QuietHandler, StandIn
from tests.support.waiting import wait_for

PASSWORD = "pa#ss %word"
_NAMES = {"network-changed", *(f"network-vif-{w}" for w in ("plugged", "unplugged", "deleted"))}
_DOMAIN = {"name": "Default"}
_LOGIN = {
    "identity": {
        "methods": ["password"],
        "password": {"user": {"name": "nova", "password": PASSWORD, "domain": _DOMAIN}},
    },
    "scope": {"project": {"name": "service", "domain": _DOMAIN}},
}


def settings(url):
    return {
        "auth_url": f"{url}/identity",
        "username": "nova",
        "password": PASSWORD,
        "region_name": "two",
        "endpoint_type": "internal",
    }


class _Handler(QuietHandler):
    def do_POST(self):
        nova, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/identity/v3/auth/tokens":
            if body != {"auth": _LOGIN} or nova.locked_out:
                return self._answer(401, {"error": {"message": "Wrong password."}})
            nova.tokens.append(secrets.token_hex())
            return self._answer(201, nova.token_body(), {"X-Subject-Token": nova.tokens[-1]})
        if self.path != "/two/internal/v2.1/os-server-external-events":
            return self._answer(404, {})
        if self.headers["X-Auth-Token"] not in nova.tokens:
            return self._answer(401, {})
        if nova.refusal:
            return self._answer(*nova.refusal)
        verdicts = []
        for event in body["events"]:
            assert event.keys() == {"name", "server_uuid", "tag", "status"}
            assert (event["name"] in _NAMES, event["status"]) == (True, "completed")
            assert str(uuid.UUID(event["server_uuid"])) == event["server_uuid"]
            verdicts.append({**event, "code": nova.codes.get(event["server_uuid"], 200)})
        nova.events += body["events"]
        status = 200 if all(verdict["code"] == 200 for verdict in verdicts) else 207
        return self._answer(status, {"events": verdicts})

    def _answer(self, status, body, headers=None):
        content = json.dumps(body).encode()
        self.send_response(status)
        own = {"Content-Type": "application/json", "Content-Length": len(content)}
        for name, value in (own | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)


class NovaApi(StandIn):
    def __init__(self, port=0):
        super().__init__(_Handler, port)
        self.tokens, self.events = [], []
        self.codes = {}
        """Nova's verdict on an instance's events, if it is not 200."""
        self.refusal = None
        self.locked_out = False

    def token_body(self):
        endpoints = [
            {"region_id": region, "interface": side, "url": f"{self.url}/{region}/{side}/v2.1"}
            for region in ("one", "two")
            for side in ("public", "internal")
        ]
        catalogue = [{"type": "compute", "name": "nova", "endpoints": endpoints}]
        token = {
            "methods": ["password"],
            "expires_at": "2999-01-01T00:00:00Z",
            "catalog": catalogue,
        }
        return {"token": token}

    def about(self, port):
        """The names of the events about a port, without their common start."""
        subject = port["device_id"], port["id"]
        names = (e["name"] for e in self.events if (e["server_uuid"], e["tag"]) == subject)
        return [name.rpartition("-")[2] for name in names]

    def wait_for(self, port, *names):
        """Until the events about a port end with these."""
        wait_for(lambda: self.about(port)[-len(names) :] == list(names), f"the events {names}")

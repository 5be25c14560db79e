"""What every plugin must do."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import pytest

from quantum.errors import ApiError, BadRequest, ConfigError, NoNetworkAvailable
from quantum.testing.sandbox import Sandbox

_SEGMENT = ("provider:network_type", "provider:physical_network", "provider:segmentation_id")


class PluginContract:
    """Subclass it as `TestSomething`, and set `name`. The plugin must be installed."""

    name: ClassVar[str]
    settings: ClassVar[str] = ""
    """The lines of the plugin's config section."""
    physical_networks: ClassVar[Sequence[str]] = ("physnet1",)
    """What a host needs uplinks to."""
    network_fields: ClassVar[Mapping[str, Any]] = {}
    """What a request for a network must say, if anything."""

    def prepare(self, sandbox: Sandbox) -> None:
        """Override to do whatever must come before the project `admin` can have a network."""

    @pytest.fixture
    def database(self) -> str:
        """Override with the URL of a new PostgreSQL database: on SQLite, requests never overlap."""
        return ""

    @pytest.fixture
    def sandbox(self, tmp_path: Path, database: str) -> Iterator[Sandbox]:
        with Sandbox(tmp_path / "server", self._config(database)) as sandbox:
            self.prepare(sandbox)
            yield sandbox

    def test_a_network_keeps_its_segment_across_a_restart(self, sandbox: Sandbox) -> None:
        network = self._network(sandbox)
        assert network["provider:plugin"] == self.name
        assert network["provider:network_type"]
        sandbox.restart()
        assert sandbox.api.get("network", network["id"]) == network

    def test_racing_requests_get_their_own_segments(self, sandbox: Sandbox) -> None:
        """A plugin with few segments may run out, but must say so with NoNetworkAvailable."""

        def create(_: int) -> dict[str, Any] | None:
            try:
                return self._network(sandbox)
            except NoNetworkAvailable:
                return None

        with ThreadPoolExecutor(8) as pool:
            made = [network for network in pool.map(create, range(8)) if network]
        assert made
        assert len(sandbox.api.list("network")) == len(made)
        assert len({str(_segment(network)) for network in made}) == len(made)

    def test_a_failed_request_uses_nothing_up(self, sandbox: Sandbox) -> None:
        """State kept anywhere but in the transaction would not roll back.

        A plugin that picks segments at random should override this test.
        """
        expected = self._segment_in_a_fresh_store(sandbox)
        bad = {**self.network_fields, "provider:plugin": "no-such-plugin"}
        body = {"networks": [dict(self.network_fields), bad]}
        with pytest.raises(BadRequest):
            sandbox.api.request("POST", "/networks", body, reply=object)
        assert sandbox.api.list("network") == []
        assert _segment(self._network(sandbox)) == expected

    def test_a_type_that_it_does_not_make_is_refused(self, sandbox: Sandbox) -> None:
        with pytest.raises(BadRequest, match="network_type"):
            self._network(sandbox, {"provider:network_type": "carrier-pigeon"})

    def test_a_port_binds_and_describes_its_vif(self, sandbox: Sandbox) -> None:
        host = sandbox.host("host1", physical_networks=self.physical_networks)
        network = self._network(sandbox)
        port = sandbox.api.create("port", {"binding:host_id": host.name}, network_id=network["id"])
        assert port["binding:vif_type"] != "binding_failed", port["status_reason"]
        vif = sandbox.api.vif(port["id"])
        assert vif.driver
        assert 0 < len(vif.bridge.encode()) <= 15
        host.sync()
        assert sandbox.api.get("port", port["id"])["status"] == "ACTIVE"

    def test_a_host_that_cannot_reach_the_segment_fails_visibly(self, sandbox: Sandbox) -> None:
        host = sandbox.host("island", physical_networks=())
        network = self._network(sandbox)
        port = sandbox.api.create("port", {"binding:host_id": host.name}, network_id=network["id"])
        needs_uplink = network["provider:physical_network"] is not None
        assert (port["binding:vif_type"] == "binding_failed") == needs_uplink
        assert port["status_reason"]

    def test_a_deleted_networks_segment_can_be_used_again(self, sandbox: Sandbox) -> None:
        host = sandbox.host("host1", physical_networks=self.physical_networks)
        network = self._network(sandbox)
        port = sandbox.api.create("port", {"binding:host_id": host.name}, network_id=network["id"])
        sandbox.api.delete("port", port["id"])
        sandbox.api.delete("network", network["id"])
        with pytest.raises(ApiError):
            self._network(sandbox, _segment(network))
        host.sync()
        assert _segment(self._network(sandbox, _segment(network))) == _segment(network)

    def test_an_unknown_setting_stops_start_up(self, sandbox: Sandbox) -> None:
        sandbox.config += "no_such_setting = 1\n"
        with pytest.raises(ConfigError, match="no_such_setting"):
            sandbox.restart()

    def _config(self, database: str) -> str:
        server = f"[server]\nplugins = {self.name}\ndatabase = {database}\n"
        return f"{server}[quotas]\nnetwork = -1\n[{self.name}]\n{self.settings}\n"

    def _network(self, sandbox: Sandbox, more: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return sandbox.api.create("network", {**self.network_fields, **(more or {})})

    def _segment_in_a_fresh_store(self, sandbox: Sandbox) -> dict[str, Any]:
        with Sandbox(sandbox.folder.with_name("fresh"), self._config("")) as fresh:
            self.prepare(fresh)
            return _segment(self._network(fresh))


def _segment(network: Mapping[str, Any]) -> dict[str, Any]:
    return {key: network[key] for key in _SEGMENT if network[key] is not None}

"""A real server in this process, with hosts that only pretend. It needs no privileges."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Self, TypeVar

from quantum.client import Client
from quantum.config import Config
from quantum.model import Host
from quantum.model.hoststate import HostState, HostUpdate, Outcome, PortReport, Receipt, Report
from quantum.server.assembly import Assembly
from quantum.server.serving import Serving
from quantum.server.settings import read_settings

T = TypeVar("T")


class PretendHost:
    """Speaks the agent's protocol when it is told to, and touches no device."""

    _internal = ("__init__",)  # `Sandbox.host` makes one.

    def __init__(self, client: Client, host: Host) -> None:
        self.name = host.name
        self._client = client
        self._state = HostState()
        client.request("PUT", f"/hosts/{host.name}", host, reply=Receipt)

    def sync(self) -> None:
        """Report every port that is bound here as wired, and confirm every order and removal."""
        path, query = f"/hosts/{self.name}", {"cursor": self._state.cursor}
        update = self._client.request("GET", f"{path}/state", query=query, reply=HostUpdate)
        self._state = self._state.updated(update)
        outcomes = tuple(Outcome(order_id=order.id, live=True) for order in update.orders)
        report = Report(
            ports=tuple(
                PortReport(port_id=port.id, binding_id=port.binding_id, wired=True)
                for port in self._state.ports.values()
            ),
            released=tuple(release.id for release in self._state.releases),
            outcomes=outcomes,
        )
        self._client.request("POST", f"{path}/reports", report, reply=Receipt)


class Sandbox:
    """A context manager. `config` is a server config's text, and `folder` its state folder."""

    api: Client
    """An admin's client."""

    def __init__(self, folder: Path, config: str = "") -> None:
        self.folder = folder
        self.config = config
        self._listen = "127.0.0.1:0"
        self._clients: list[Client] = []

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def restart(self) -> None:
        """Start again at the same address, with `config` as it is now."""
        self._stop()
        self._start()

    def client(self, project: str, *, role: str = "member") -> Client:
        return self._client(self.api.create("token", project_id=project, role=role)["secret"])

    def host(self, name: str, *, physical_networks: Sequence[str] = ("physnet1",)) -> PretendHost:
        """Register a host that has an end for tunnels, and uplinks to these physical networks."""
        token = self.api.create("token", role="agent", hosts=[name])["secret"]
        uplinks = {physical: f"eth{n}" for n, physical in enumerate(physical_networks, 1)}
        host = Host(
            name=name,
            hypervisor="pretend",
            switch="pretend",
            vif_type="tap",
            uplinks=uplinks,
            tunnel_address="192.0.2.1",
        )
        return PretendHost(self._client(token), host)

    def wait_for(self, condition: Callable[[], T | None], what: str, *, seconds: float = 30) -> T:
        """The first true value of `condition()`. If none comes, fail, naming `what`."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            if time.monotonic() > deadline:
                listeners = self.api.list("listener")
                raise AssertionError(f"Waited {seconds} s for {what}. Listeners: {listeners}")
            time.sleep(0.02)
        return value

    def _client(self, token: str) -> Client:
        url, certificate = self._settings.folder.address()
        self._clients.append(Client(url, token, ca=certificate))
        return self._clients[-1]

    def _start(self) -> None:
        config = Config(self.config)
        self._settings = read_settings(config, self.folder, self._listen)
        self._serving = Serving(Assembly(config, self._settings))
        ready: Future[str] = Future()

        def serve() -> None:
            try:
                self._serving.run(ready.set_result)
            except Exception as error:
                ready.set_exception(error)

        self._thread = threading.Thread(target=serve, name="sandbox", daemon=True)
        self._thread.start()
        self._listen = f"127.0.0.1:{ready.result(120).rpartition(':')[2]}"
        self.api = self._client(self._settings.folder.admin_token())

    def _stop(self) -> None:
        for client in self._clients:
            client.close()
        self._serving.stop()
        self._thread.join()

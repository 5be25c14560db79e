"""Making guests: their names, ports and records. A failure leaves nothing."""

import itertools
import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from quantum.client import Json
from quantum.hints import shown
from quantum.lab.errors import LabError
from quantum.lab.guests import if_possible
from quantum.lab.machines import Host
from quantum.lab.nics import Nic

if TYPE_CHECKING:
    from quantum.lab.cloud import Lab

_GUEST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_RESERVED_NAME = re.compile(r"management|trunk|public|outside|server\d*|host\d+|quantum-.*")
_DNS_LABEL = re.compile(r"(?!\d+$)[a-z0-9](?:[a-z0-9-]*[a-z0-9])?")


class Boot:
    """One guest's coming. Each step puts its reversal in `undo`."""

    def __init__(
        self, lab: "Lab", places: Path, name: str | None, undo: ExitStack, project_id: str = "admin"
    ) -> None:
        self._lab = lab
        self._undo = undo
        self._project_id = project_id
        self._dns_name = name.lower() if name and _DNS_LABEL.fullmatch(name.lower()) else ""
        self.folder = _reserve(places, name)
        undo.callback(shutil.rmtree, self.folder)

    def nics(self, on: Json | Sequence[Json], host: Host | None, static: bool) -> tuple[Nic, ...]:
        """One for each network or port. With no host, they are for the trunk."""
        return tuple(self._nic(one, host, static) for one in ([on] if isinstance(on, dict) else on))

    def chosen_network(self, host: Host) -> Json:
        """What the server's plugin gives a guest that names none. It may be built for this one."""
        api, wanted = self._lab.api, {"host": host.name, "project_id": self._project_id}
        body = {"choose_network": wanted}
        network = api.request("POST", "/choose-network", body, reply=dict[str, Json])["network"]
        if self._lab.filters:
            return network
        return api.update("network", network["id"], port_security_enabled=False)

    def _nic(self, on: Json, host: Host | None, static: bool) -> Nic:
        api, name = self._lab.api, self.folder.name
        if owns_port := "mac_address" not in on:
            names = {"name": name, "device_id": name, "dns_name": self._dns_name}
            port = self._lab.port(on, host, project_id=self._project_id, **names)
            self._undo.callback(if_possible, api.delete, "port", port["id"])
        else:
            port = self._take(on["id"], host)
        if port["binding:vif_type"] == "binding_failed":
            raise LabError(f"The port cannot be bound on {host}: {port['status_reason']}")
        nic = Nic.of(api, port["id"], owns_port=owns_port, static=static)
        return nic if host else replace(nic, vif=replace(nic.vif, host="", driver=""))

    def _take(self, port_id: str, host: Host | None) -> Json:
        api = self._lab.api
        users = {nic.port_id: guest for guest in self._lab.guests for nic in guest.interfaces}
        if user := users.get(port_id):
            raise LabError(f"The guest {user} has that port. `quantum lab rm {user}` frees it.")
        port = api.get("port", port_id)
        if host:
            before = {"binding:host_id": port["binding:host_id"]}
            port = api.update("port", port_id, {"binding:host_id": host.name})
            self._undo.callback(if_possible, api.update, "port", port_id, before)
        return port


def _reserve(places: Path, name: str | None) -> Path:
    if name is not None and not _GUEST_NAME.fullmatch(name):
        raise LabError(
            f"{shown(name)} cannot name a guest. Use up to 63 letters, digits, dots, hyphens "
            "and underscores, starting with a letter or a digit."
        )
    if name and _RESERVED_NAME.fullmatch(name):
        raise LabError(f"The lab keeps the name '{name}' for itself. Choose another.")
    for candidate in [name] if name else (f"guest{n}" for n in itertools.count(1)):
        with suppress(FileExistsError):
            (folder := places / candidate).mkdir()
            return folder
    raise LabError(f"There is already a guest '{name}'. `quantum lab rm {name}` removes it.")

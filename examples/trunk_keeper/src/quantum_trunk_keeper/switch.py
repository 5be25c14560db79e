"""A pretend hardware switch, managed by XML-RPC on loopback. A power cut clears its trunks."""

import sys
import threading
from xmlrpc.server import SimpleXMLRPCServer


class Trunks:
    """The switch's management interface."""

    def __init__(self) -> None:
        self._vlans: dict[str, set[int]] = {}
        self._configured = False

    def is_configured(self) -> bool:
        return self._configured

    def configure(self, trunks: dict[str, list[int]]) -> None:
        self._vlans = {port: set(vlans) for port, vlans in trunks.items()}
        self._configured = True

    def allow(self, port: str, vlan: int) -> None:
        self._vlans.setdefault(port, set()).add(vlan)

    def forbid(self, port: str, vlan: int) -> None:
        self._vlans.get(port, set()).discard(vlan)

    def show(self) -> dict[str, list[int]]:
        return {port: sorted(vlans) for port, vlans in list(self._vlans.items()) if vlans}


class Switch:
    def __init__(self, port: int = 0) -> None:
        self.port = port
        self.trunks = Trunks()

    def connect(self) -> None:
        server = SimpleXMLRPCServer(("127.0.0.1", self.port), logRequests=False, allow_none=True)
        server.register_instance(self.trunks)
        self._server, self.port = server, server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.05]).start()

    def disconnect(self, *, lose_power: bool = False) -> None:
        self._server.shutdown()
        self._server.server_close()
        if lose_power:
            self.trunks = Trunks()


if __name__ == "__main__":
    Switch(int(sys.argv[1])).connect()

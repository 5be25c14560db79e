"""The VIF driver for a compute service that makes its own NICs, and only needs them described."""

import msgspec

from quantum.vif import Vif, VifDriver


class NoopDriver(VifDriver):
    """It touches nothing. The agent wires the device when the compute service has made it."""

    def plug(self, vif: Vif, instance: str) -> bool:
        return False

    def unplug(self, vif: Vif, instance: str) -> None:
        return

    def describe(self, vif: Vif) -> str:
        """The whole `Vif`, as JSON."""
        return msgspec.json.format(msgspec.json.encode(vif)).decode()

"""The `[metadata]` section."""

from quantum.model import Settings


class MetadataSettings(Settings, frozen=True):
    address: str = "169.254.169.254"

"""Contract tests, and a sandbox, for those who write plugins, listeners and drivers. Public.

It needs pytest: install `quantum-net[testing]`.
"""

import pytest

pytest.register_assert_rewrite(
    "quantum.testing.drivers", "quantum.testing.listeners", "quantum.testing.plugins"
)

from quantum.testing.drivers import DriverContract, RemoteDriverContract  # noqa: E402
from quantum.testing.listeners import ListenerContract  # noqa: E402
from quantum.testing.plugins import PluginContract  # noqa: E402
from quantum.testing.sandbox import PretendHost, Sandbox  # noqa: E402

__all__ = [
    "DriverContract",
    "ListenerContract",
    "PluginContract",
    "PretendHost",
    "RemoteDriverContract",
    "Sandbox",
]

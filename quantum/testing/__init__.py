"""Contract tests, and a sandbox, for those who write plugins and listeners. Public.

It needs pytest: install `quantum-net[testing]`.
"""

import pytest

pytest.register_assert_rewrite("quantum.testing.listeners", "quantum.testing.plugins")

from quantum.testing.listeners import ListenerContract  # noqa: E402
from quantum.testing.plugins import PluginContract  # noqa: E402
from quantum.testing.sandbox import PretendHost, Sandbox  # noqa: E402

__all__ = ["ListenerContract", "PluginContract", "PretendHost", "Sandbox"]

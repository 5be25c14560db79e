"""Subnet pools."""

from typing import Any

from quantum.core.resource import Resource

RESOURCES: tuple[Resource[Any], ...] = ()

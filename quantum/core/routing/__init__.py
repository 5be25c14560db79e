"""Routers and floating IPs, and the hosts that run them."""

from collections.abc import Collection, Sequence
from typing import Any

from quantum.core.context import Context
from quantum.core.facts import Fact
from quantum.core.resource import Resource
from quantum.model.hostrouter import HostRouter, RouterReport

RESOURCES: tuple[Resource[Any], ...] = ()


def follow(ctx: Context, facts: Sequence[Fact]) -> None:
    return


def on_host(ctx: Context, host: str, ids: Collection[str] | None) -> Sequence[HostRouter]:
    """Those of these routers that the host runs or, given None, all that it runs."""
    return ()


def diversions(ctx: Context, port_ids: Collection[str]) -> dict[str, str]:
    """`HostPort.divert_to`, for those of these ports that have one."""
    return {}


def observe(ctx: Context, host: str, reports: Sequence[RouterReport]) -> None:
    return

"""Finds plugins, listeners, drivers and switches by entry point, and checks them as they load."""

import inspect
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from stevedore import DriverManager

from quantum.errors import LoadError
from quantum.hints import nearest
from quantum.model import Settings

PLUGINS = "quantum.plugins"
LISTENERS = "quantum.listeners"
VIF_DRIVERS = "quantum.vif_drivers"
SWITCHES = "quantum.switches"
COMMANDS = "quantum.commands"

NOUNS = {PLUGINS: "plugin", LISTENERS: "listener", VIF_DRIVERS: "VIF driver", SWITCHES: "switch"}


@cache  # Each reading opens every installed distribution. stevedore keeps its own likewise.
def installed(group: str) -> Mapping[str, EntryPoint]:
    """What is installed in a group, without importing any of it."""
    return {entry.name: entry for entry in entry_points(group=group)}


def spelt(group: str, name: str) -> str:
    """What is installed under `name` in any letter case, by its own spelling. Or else `name`."""
    names = installed(group)
    return name if name in names else {own.lower(): own for own in names}.get(name.lower(), name)


def load(group: str, name: str, contract: type) -> Any:
    """The class installed under `name`, once it is seen to fulfil `contract`."""
    noun = NOUNS[group]
    if name not in (names := installed(group)):
        raise LoadError(f"No {noun} named '{name}' is installed. {nearest(name, names)}")
    try:
        found: Any = DriverManager(group, name, on_load_failure_callback=_raise).driver
    except Exception as error:
        raise LoadError(f"The {noun} '{name}' could not be loaded: {error}") from error
    if faults := breaches(found, contract):
        raise LoadError(f"The {noun} '{name}' breaks its contract: {'; '.join(faults)}.")
    return found


def breaches(found: Any, contract: type) -> list[str]:
    """Each way in which a class fails to be a usable subclass of `contract`."""
    if not isinstance(found, type):
        return [f"its entry point must name a subclass of {contract.__name__}, not {found!r}"]
    faults = []
    if not issubclass(found, contract):
        faults.append(f"it must subclass {contract.__module__}.{contract.__name__}")
    required: frozenset[str] = getattr(contract, "__abstractmethods__", frozenset())
    for name, model in inspect.getmembers(contract, inspect.isfunction):
        if name.startswith("_") and name != "__init__":
            continue
        wanted = list(inspect.signature(model).parameters)
        call = f"{name}({', '.join(wanted)})"
        method = getattr(found, name, None)
        if name in required and (method is model or method is None):
            faults.append(f"it lacks {call}")
        elif issubclass(found, contract) and not _accepts(found, name, len(wanted)):
            faults.append(f"its {name} must be a plain method that can be called as {call}")
    settings = getattr(found, "Settings", Settings)
    if not (isinstance(settings, type) and issubclass(settings, Settings)):
        faults.append("its Settings must subclass quantum.model.Settings")
    return faults


def _accepts(owner: type, name: str, arguments: int) -> bool:
    method = getattr(owner, name)
    if isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod):
        arguments -= 1
    try:
        inspect.signature(method).bind(*[None] * arguments)
    except TypeError:
        return False
    return not inspect.iscoroutinefunction(method)


def _raise(manager: object, entry_point: object, error: BaseException) -> None:
    raise error

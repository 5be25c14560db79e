"""The VIF driver contract, and its loader. Public."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from quantum import loader, model
from quantum.config import Config
from quantum.model import Vif

__all__ = ["Vif", "VifDriver", "load_driver"]


class VifDriver(ABC):
    """Attaches NICs to the guests of one kind of hypervisor.

    On a Linux host a driver only makes the NIC: bridges, tags and filters are the agent's.
    `plug` and `unplug` may be repeated, and raise `quantum.errors.PlugError` when they fail.
    """

    Settings: ClassVar[type[model.Settings]] = model.Settings
    """The keys of the config section that has the driver's name."""

    def __init__(self, settings: Any) -> None:
        """Keeps the settings. It must not touch the hypervisor."""
        self.settings = settings

    @abstractmethod
    def plug(self, vif: Vif, instance: str) -> None:
        """Give the instance this NIC, unless it has it. A failure leaves nothing behind."""

    @abstractmethod
    def unplug(self, vif: Vif, instance: str) -> None:
        """Take the NIC away. It is no error if the NIC, or the instance, has already gone."""

    @abstractmethod
    def describe(self, vif: Vif) -> str:
        """The NIC in the hypervisor's own notation, for a guest that does not exist yet."""


def load_driver(name: str, config: Path | str | None = None, **settings: Any) -> VifDriver:
    """The installed driver `name`, set up by keywords or by its section of a config file."""
    kind: type[VifDriver] = loader.load(loader.VIF_DRIVERS, name, VifDriver)
    if not settings:
        return kind(Config.read(config).section(name, kind.Settings))
    if config is not None:
        raise TypeError("Give a driver's settings as keywords or in a config file, not both.")
    return kind(kind.Settings(**settings))

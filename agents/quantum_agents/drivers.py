"""Loads the VIF drivers that an agent runs."""

from quantum import loader
from quantum.config import Config
from quantum.errors import LoadError, PlugError
from quantum.vif import Vif, VifDriver, load_driver

OTHER_DRIVERS = ("noop",)


class Unavailable(VifDriver):
    """Stands in for a driver that cannot be imported, as taps can be wired without one."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def plug(self, vif: Vif, instance: str) -> bool:
        raise PlugError(self.reason)

    def unplug(self, vif: Vif, instance: str) -> None:
        raise PlugError(self.reason)

    def describe(self, vif: Vif) -> str:
        raise PlugError(self.reason)


def load_drivers(config: Config, hypervisor: str) -> dict[str, VifDriver]:
    """The hypervisor's driver, set up by its section, and those that every agent runs."""
    try:
        kind: type[VifDriver] = loader.load(loader.VIF_DRIVERS, hypervisor, VifDriver)
    except LoadError as error:
        if error.__cause__ is None:  # It is not installed, or breaks its contract.
            raise config.error("agent", "hypervisor", str(error)) from None
        driver: VifDriver = Unavailable(str(error))
    else:
        driver = kind(config.section(hypervisor, kind.Settings))
    return {hypervisor: driver, **{name: load_driver(name) for name in OTHER_DRIVERS}}

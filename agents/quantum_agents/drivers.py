"""Loads the VIF drivers that an agent runs."""

from quantum import loader
from quantum.config import Config
from quantum.errors import LoadError, PlugError
from quantum.vif import RemoteDriver, Vif, VifDriver, load_driver

OTHER_DRIVERS = ("noop",)


class Unavailable(VifDriver):
    """Stands in for a driver whose SDK is missing, as taps can be wired without one."""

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
        raise config.error("agent", "hypervisor", str(error)) from None
    driver = kind(config.section(hypervisor, kind.Settings))
    try:
        driver.check()
    except LoadError as error:
        if isinstance(driver, RemoteDriver):  # Its agent can do nothing without it.
            raise
        driver = Unavailable(f"{str(error).rstrip('.')}. Then restart the host's agent.")
    return {hypervisor: driver, **{name: load_driver(name) for name in OTHER_DRIVERS}}

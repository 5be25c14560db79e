"""The VIF driver contract, and its loader. Public."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct

from quantum import loader, model
from quantum.config import Config
from quantum.errors import PlugError
from quantum.model import Segment, Vif

__all__ = ["Nic", "RemoteDriver", "Vif", "VifDriver", "load_driver"]


class VifDriver(ABC):
    """Attaches NICs to the guests of one kind of hypervisor.

    On a Linux host a driver only makes the NIC: bridges, tags and filters are the agent's.
    Every method may be repeated, or called from several threads at once, and raises
    `quantum.errors.PlugError` with the hypervisor's own reason when it fails.
    An instance is named by its UUID or by its unique name.
    """

    Settings: ClassVar[type[model.Settings]] = model.Settings
    """The keys of the config section that has the driver's name."""

    def __init__(self, settings: Any) -> None:
        """Keeps the settings. It must not touch the hypervisor."""
        self.settings = settings

    @abstractmethod
    def plug(self, vif: Vif, instance: str) -> bool:
        """Give the instance this NIC, unless it has it. A failure leaves nothing behind.

        If it cannot be sure of that, it raises `PlugUncertain`.
        True if the NIC is live now; False if it will appear when the guest next starts.
        """

    @abstractmethod
    def unplug(self, vif: Vif, instance: str) -> None:
        """Take the NIC away. It is no error if the NIC, or the instance, has already gone."""

    @abstractmethod
    def describe(self, vif: Vif) -> str:
        """The NIC in the hypervisor's own notation, for a guest that does not exist yet."""

    def check(self) -> None:
        """Raise `LoadError` if something that plugging needs, such as an SDK, is not installed."""
        return

    def close(self) -> None:
        """End any session with the hypervisor. A later call opens another."""
        return


class Nic(Struct, frozen=True, kw_only=True):
    """A guest's NIC, as its hypervisor shows it."""

    instance: str
    """The guest's UUID."""
    device: str
    """What the hypervisor's own tools call the NIC."""
    mac_address: str
    live: bool
    """The guest is running, with the NIC connected."""
    physical_network: str | None
    """None if the NIC is on no switch that the driver's settings name."""
    vlan: int | None
    """None if its frames are not tagged."""
    locked_to: tuple[str, ...] | None = None
    """The addresses that the driver has locked it to, sorted as text."""


class RemoteDriver(VifDriver):
    """A driver for a hypervisor that has its own switch and no agent on its hosts.

    An agent elsewhere runs it for them. `host` is the hypervisor's own name for one of its hosts.
    `plug` also does what `prepare` does, so that a compute node needs nothing else.
    If `vif.host` is empty, `unplug` takes the NIC away on whichever host its guest is.
    """

    can_lock: ClassVar[bool] = False
    """Whether `plug` applies `Vif.locked_to`, and `lock` works."""

    @abstractmethod
    def uplinks(self) -> Mapping[str, str]:
        """The switch or device for each physical network, from the settings alone."""

    @abstractmethod
    def prepare(self, host: str, segment: Segment, mtu: int) -> None:
        """Make the segment's network, for this host and all that its guests can move to."""

    @abstractmethod
    def release(self, host: str, segment: Segment) -> None:
        """Remove the segment's network, if this driver made it and no guest anywhere is on it.

        Raises `PlugError` while a guest of this host still is.
        """

    @abstractmethod
    def nics(self, host: str) -> Sequence[Nic]:
        """Every NIC of the host's guests, whoever made it. A failed read raises."""

    @abstractmethod
    def connect(self, nic: Nic, connected: bool) -> None:
        """Pull a NIC's cable out, or put it back, in a way that lasts across a guest's restart."""

    def lock(self, nic: Nic, addresses: Sequence[str] | None) -> None:
        """Let a NIC send only from its MAC and these addresses. None undoes that."""
        raise PlugError("This hypervisor cannot lock a NIC to its addresses.")


def load_driver(name: str, /, *, config: Path | str | None = None, **settings: Any) -> VifDriver:
    """The installed driver `name`, set up by keywords or by its section of a config file."""
    kind: type[VifDriver] = loader.load(loader.VIF_DRIVERS, name, VifDriver)
    if settings and config is not None:
        raise TypeError("Give a driver's settings as keywords or in a config file, not both.")
    from_file = Config.read(config).section
    driver = kind(kind.Settings(**settings) if settings else from_file(name, kind.Settings))
    driver.check()
    return driver

"""What every VIF driver must do."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, ClassVar, Protocol

import pytest
from msgspec.structs import replace

from quantum.errors import PlugError
from quantum.model import Segment, Vif
from quantum.model.resources import tap_name
from quantum.vif import Nic, RemoteDriver, VifDriver, load_driver


class Guest(Protocol):
    """A running guest. Its methods ask the hypervisor, never the driver."""

    name: str

    def macs(self) -> Sequence[str]:
        """The MAC of each of its NICs, in lower case."""

    def add_nic(self, vif: Vif) -> None:
        """Give it a NIC with this MAC, as an operator would by hand."""


class RemoteGuest(Guest, Protocol):
    def vlans(self) -> Sequence[int]:
        """The VLAN id of each network on its host."""

    def link(self, mac: str) -> tuple[int | None, bool]:
        """A NIC's VLAN id, and whether it is connected."""


class DriverContract:
    """Subclass it as `TestSomething`, set `name`, and write the `guest` fixture.

    The driver must be installed.
    """

    name: ClassVar[str]
    makes_nics: ClassVar[bool] = True
    """False for a driver that only describes NICs, and must leave guests as they are."""
    host: str = "host1"
    """The guest's host, as its hypervisor names it."""

    @pytest.fixture
    def guest(self) -> Guest:
        """A running guest with room for three more NICs."""
        raise NotImplementedError("Write a `guest` fixture.")

    @pytest.fixture
    def settings(self) -> dict[str, Any]:
        """The keywords for `load_driver`."""
        return {}

    @pytest.fixture
    def driver(self, settings: dict[str, Any]) -> Iterator[VifDriver]:
        with closing(load_driver(self.name, **settings)) as driver:
            yield driver

    def new_vif(self, *, vlan: int = 100) -> Vif:
        """A new port's NIC, on `physnet1`. Override it to change the binding."""
        port = uuid.uuid4()
        return Vif(
            port_id=str(port),
            network_id=str(uuid.UUID(int=vlan)),
            host=self.host,
            mac_address="fa:16:3e:" + port.bytes[:3].hex(":"),
            mtu=1500,
            segment=Segment(network_type="vlan", physical_network="physnet1", segmentation_id=vlan),
            driver=self.name,
            vif_type="tap",
            bridge="br0",
            device=tap_name(str(port)),
        )

    def _with(self, macs: Sequence[str], *vifs: Vif) -> list[str]:
        """The MACs that a guest should have once these are plugged."""
        return sorted([*macs, *(vif.mac_address for vif in vifs if self.makes_nics)])

    def test_it_plugs_one_nic_however_often_it_is_asked(
        self, driver: VifDriver, guest: Guest
    ) -> None:
        before, vif = guest.macs(), self.new_vif()
        for _ in range(2):
            assert driver.plug(vif, guest.name) is self.makes_nics
            assert sorted(guest.macs()) == self._with(before, vif)

    def test_it_unplugs_one_nic_however_often_it_is_asked(
        self, driver: VifDriver, guest: Guest
    ) -> None:
        before, gone, kept = guest.macs(), self.new_vif(), self.new_vif()
        driver.plug(gone, guest.name)
        driver.plug(kept, guest.name)
        for _ in range(2):
            driver.unplug(gone, guest.name)
            assert sorted(guest.macs()) == self._with(before, kept)

    @pytest.mark.parametrize("count", [1, 3], ids=["the same NIC", "different NICs"])
    def test_calls_may_race(self, driver: VifDriver, guest: Guest, count: int) -> None:
        before, vifs = guest.macs(), [self.new_vif() for _ in range(count)]
        calls = vifs * (3 // count)
        assert set(_at_once(driver.plug, calls, guest.name)) == {self.makes_nics}
        assert sorted(guest.macs()) == self._with(before, *vifs)
        _at_once(driver.unplug, calls, guest.name)
        assert sorted(guest.macs()) == self._with(before)

    def test_an_unknown_instance_gets_no_nic_and_has_none_to_lose(
        self, driver: VifDriver, guest: Guest
    ) -> None:
        before, vif = guest.macs(), self.new_vif()
        for unknown in (f"{guest.name}-2", guest.name[:-1], str(uuid.uuid4())):
            if self.makes_nics:
                with pytest.raises(PlugError, match=unknown):
                    driver.plug(vif, unknown)
            else:
                assert driver.plug(vif, unknown) is False
            driver.unplug(vif, unknown)
        assert guest.macs() == before

    def test_someone_elses_nic_is_neither_doubled_nor_removed(
        self, driver: VifDriver, guest: Guest
    ) -> None:
        """`plug` may refuse the port, or be content with the NIC that is there."""
        vif = self.new_vif()
        guest.add_nic(replace(self.new_vif(), mac_address=vif.mac_address))
        before = guest.macs()
        assert vif.mac_address in before
        with suppress(PlugError):
            driver.plug(vif, guest.name)
        assert guest.macs() == before
        driver.unplug(vif, guest.name)
        assert guest.macs() == before

    def test_it_keeps_no_nics_in_its_head(self, driver: VifDriver, guest: Guest) -> None:
        """A process that plugs a NIC need not be the one that unplugs it."""
        before, vif = guest.macs(), self.new_vif()
        driver.plug(vif, guest.name)
        driver.close()
        with closing(type(driver)(driver.settings)) as another:
            another.unplug(vif, guest.name)
        assert sorted(guest.macs()) == self._with(before)
        driver.plug(vif, guest.name)
        assert sorted(guest.macs()) == self._with(before, vif)

    def test_it_describes_a_nic_without_making_it(self, driver: VifDriver, guest: Guest) -> None:
        before, vif = guest.macs(), self.new_vif()
        assert vif.mac_address in driver.describe(vif)
        assert guest.macs() == before


class RemoteDriverContract(DriverContract):
    """`DriverContract`, and the rest of a `RemoteDriver`.

    The settings must map `physnet1` but not `nowhere`. VLANs 10 and 100 must start unused.
    """

    def test_it_names_its_uplinks(self, driver: RemoteDriver) -> None:
        assert driver.uplinks()["physnet1"]

    def test_a_network_is_made_once_and_released_alone(
        self, driver: RemoteDriver, guest: RemoteGuest
    ) -> None:
        before = guest.vlans()
        hundred, ten = self.new_vif(vlan=100).segment, self.new_vif(vlan=10).segment
        for segment in (hundred, ten):
            _at_once(driver.prepare, [self.host] * 3, segment, 1500)
        assert sorted(guest.vlans()) == sorted([*before, 10, 100])
        for _ in range(2):
            driver.release(self.host, ten)
            assert sorted(guest.vlans()) == sorted([*before, 100])

    def test_a_network_comes_with_its_first_nic_and_goes_with_its_last(
        self, driver: RemoteDriver, guest: RemoteGuest
    ) -> None:
        first, last = self.new_vif(), self.new_vif()
        _at_once(driver.plug, [first, last], guest.name)
        assert guest.vlans().count(100) == 1
        driver.unplug(first, guest.name)
        with pytest.raises(PlugError):
            driver.release(self.host, last.segment)
        assert guest.link(last.mac_address) == (100, True)
        driver.unplug(last, guest.name)
        assert 100 not in guest.vlans()

    def test_an_unplug_that_names_no_host_finds_the_guest(
        self, driver: RemoteDriver, guest: RemoteGuest
    ) -> None:
        before, vif = guest.macs(), self.new_vif()
        driver.plug(vif, guest.name)
        driver.unplug(replace(vif, host=""), guest.name)
        driver.release(self.host, vif.segment)
        assert guest.macs() == before
        assert 100 not in guest.vlans()

    def test_a_refused_plug_leaves_no_network(
        self, driver: RemoteDriver, guest: RemoteGuest
    ) -> None:
        before, vif = (guest.macs(), guest.vlans()), self.new_vif()
        for wrong in ({"physical_network": "nowhere"}, {"network_type": "pigeon"}):
            with pytest.raises(PlugError, match=next(iter(wrong.values()))):
                driver.plug(replace(vif, segment=replace(vif.segment, **wrong)), guest.name)
        with pytest.raises(PlugError):
            driver.plug(vif, "nobody")
        assert (guest.macs(), guest.vlans()) == before

    def test_it_lists_nics_whoever_made_them(
        self, driver: RemoteDriver, guest: RemoteGuest
    ) -> None:
        ours, theirs = self.new_vif(), self.new_vif()
        driver.plug(ours, guest.name)
        guest.add_nic(theirs)
        nic = self._listed(driver, ours)
        assert (nic.live, nic.physical_network, nic.vlan) == (True, "physnet1", 100)
        assert self._listed(driver, theirs).instance == nic.instance
        driver.unplug(ours, nic.instance)
        assert ours.mac_address not in {nic.mac_address for nic in driver.nics(self.host)}

    def test_it_pulls_a_cable_and_puts_it_back(
        self, driver: RemoteDriver, guest: RemoteGuest
    ) -> None:
        vif = self.new_vif()
        driver.plug(vif, guest.name)
        for connected in (False, False, True, True):
            driver.connect(self._listed(driver, vif), connected)
            assert guest.link(vif.mac_address)[1] is connected
            assert self._listed(driver, vif).live is connected

    def test_a_renamed_guest_still_loses_its_nic(
        self, driver: RemoteDriver, guest: RemoteGuest
    ) -> None:
        before, vif = guest.macs(), self.new_vif()
        driver.plug(vif, guest.name)
        driver.unplug(vif, "its-former-name")
        assert guest.macs() == before

    def _listed(self, driver: RemoteDriver, vif: Vif) -> Nic:
        (nic,) = (nic for nic in driver.nics(self.host) if nic.mac_address == vif.mac_address)
        return nic


def _at_once(function: Callable[..., Any], firsts: Sequence[Any], *rest: Any) -> list[Any]:
    with ThreadPoolExecutor(len(firsts)) as threads:
        return list(threads.map(lambda first: function(first, *rest), firsts))

"""The world beyond the cloud: the external network's subnets, and the place at their gateway."""

from quantum.lab import linux
from quantum.lab.machines import Switch
from quantum.lab.places import Place

# All are from the ranges for documentation (RFC 5737 and RFC 3849).
CIDRS = ("203.0.113.0/24", "2001:db8:0:1::/64")


class Outside(Place):
    address, address6 = "203.0.113.1", "2001:db8:0:1::1"
    """The gateways of `public`."""
    beyond, beyond6 = "198.51.100.1", "2001:db8:ffff::1"
    """Its addresses in no subnet of the cloud's, which only a route through a gateway reaches."""

    def __init__(self, switch: Switch) -> None:
        super().__init__(switch.folder.with_name("outside"), switch)
        self._switch = switch

    def start(self) -> None:
        if self.running:
            return
        self.stop()
        self.open()
        self._switch.ip(
            f"link add {self} index 999 type veth peer name eth0 netns {self.holder.pid}",
            f"link set {self} addrgenmode none",
            f"link set {self} master {self._switch} up",
        )
        self.call(linux.finish_checksums, "eth0")
        self.call(linux.sysctl, {"ipv4/conf/all/arp_ignore": 1, "ipv6/conf/eth0/accept_dad": 0})
        self.ip(
            "link set eth0 address 02:00:00:00:00:fd up",
            f"address add {self.address}/24 dev eth0",
            f"address add {self.address6}/64 dev eth0",
            f"address add {self.beyond}/32 dev lo",
            f"address add {self.beyond6}/128 dev lo",
        )

    def stop(self) -> None:
        if self.holder.record.exists():
            self.close()
            self._switch.run("ip", "link", "del", self.name, check=False)
            self.holder.record.unlink()

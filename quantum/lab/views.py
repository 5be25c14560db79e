"""A lab, described for a person."""

from contextlib import suppress

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantum.errors import QuantumError
from quantum.lab.cloud import Lab

_SWITCHES = {
    None: "Linux bridges",
    "system": "Open vSwitch (kernel datapath)",
    "netdev": "Open vSwitch (userspace datapath)",
}


def switch_name(lab: Lab) -> str:
    return _SWITCHES[lab.datapath]


def summary(lab: Lab) -> str:
    hosts = f"{len(lab.hosts)} host{'s' * (len(lab.hosts) > 1)}"
    lack = f"This kernel's bridges can have no VLANs. The first plugin is {lab.plugin}.\n"
    unfiltered = (
        "Its networks have no port security, which needs br_netfilter: `modprobe br_netfilter`.\n"
    )
    return (
        f"The lab is up: {hosts} on {switch_name(lab)}.\n{'' if lab.vlans else lack}"
        f"{'' if lab.filters else unfiltered}API   {lab.url}\n"
        f"Logs  {lab.server.folder.parent}/*/*.log"
    )


def print_status(lab: Lab) -> None:
    console = Console(highlight=False, markup=False)
    console.print(summary(lab), soft_wrap=True)
    for table in (_machines(lab), _guests(lab)):
        if table.row_count:
            console.print()
            console.print(table)


def _machines(lab: Lab) -> Table:
    table = Table("MACHINE", "ADDRESS", "PARTS", box=None, pad_edge=False)
    for machine in (lab.server, *lab.hosts):
        parts = Text(", ").join(
            Text(part.name, "green") if part.running else Text(f"{part.name} (stopped)", "red")
            for part in machine.parts
        )
        table.add_row(
            machine.name, machine.address, parts if machine.running else Text("off", "red")
        )
    return table


def _guests(lab: Lab) -> Table:
    table = Table(
        "GUEST", "HOST", "NETWORK", "VLAN/VNI", "ADDRESS", "STATE", box=None, pad_edge=False
    )
    ports, names, unlisted = {}, {}, "no answer from the server"
    with suppress(QuantumError):
        if lab.server.daemon.running:
            ports = {port["id"]: port for port in lab.api.list("port")}
            names = {network["id"]: network["name"] for network in lab.api.list("network")}
            unlisted = "its port was deleted"
    for guest in lab.guests:
        port = ports.get(guest.port_id, {"status": "on", "status_reason": unlisted})
        state = ": ".join(filter(None, [port["status"], port["status_reason"]]))
        state = state if guest.running else "off"
        table.add_row(
            guest.name,
            guest.vif.host or "trunk",
            names.get(guest.vif.network_id) or guest.vif.network_id[:8],
            str(guest.vif.segment.segmentation_id or ""),
            "\n".join(guest.addresses),
            Text(state, "green" if state == "ACTIVE" else "red"),
        )
    return table

"""All that a host has, as lines of text that are the same whenever it carries nothing."""

import os
import re
from contextlib import suppress

_LISTINGS = {
    "link": "ip -oneline link",
    "address": "ip -oneline address",
    "route": "ip -4 route show table all; ip -6 route show table all",
    "policy": "ip -4 rule; ip -6 rule",
    "rule": "nft --stateless list ruleset",
    "setting": "sysctl net.ipv4.ip_forward net.ipv6.conf.all.forwarding",
}
_OVS_LISTINGS = {
    "port": "ovs-vsctl list-ports br-int",
    "flow": "ovs-ofctl -O OpenFlow14 --no-stats --names dump-flows br-int",
}
# A reboot changes indexes and MACs, and the kernel reports carriers in its own time.
_INCIDENTAL = re.compile(
    r"^\d+: |@if\d+|(link-netns\w*|link/ether|state|qdisc) \S+|NO-CARRIER,|,LOWER_UP|,PROMISC"
)
# What comes with a carrier, and flows that lapse by themselves.
_PASSING = re.compile(r"fe80::|ff00::/8|hard_timeout=")


def processes(host):
    """The folder in /proc and the command line of each."""
    for folder in (host.holder.proc / "root/proc").glob("[0-9]*"):
        with suppress(OSError):
            words = (folder / "cmdline").read_bytes().decode().split("\0")
            yield folder, " ".join(words).strip() or f"[{(folder / 'comm').read_text().strip()}]"


def belongings(host, switch):
    listings = _LISTINGS | (_OVS_LISTINGS if switch == "ovs" else {})
    lines = [f"process {command}" for _, command in processes(host)]
    script = "".join(f"{command}; echo ==; " for command in listings.values())
    texts = host.run("sh", "-ec", script).stdout.split("==\n")[:-1]
    for kind, text in zip(listings, texts, strict=True):
        lasting = (line for line in text.splitlines() if not _PASSING.search(line))
        lines += (f"{kind} {_INCIDENTAL.sub('', line).strip()}" for line in lasting)
    return sorted([*lines, *host.call(_files, host)])


def _files(host):
    """Namespaces are among them. The folders that hold them, and the like, may stay."""
    found = []
    for top in ("/run", str(host.inside / "state")):
        for folder, folders, files in os.walk(top):
            if folder == "/run":
                folders[:] = set(folders) - {"lab", "openvswitch"}  # Neither is the agent's.
            names = files if folder == top else files + folders
            found += (f"file {folder}/{name}" for name in names)
    return found

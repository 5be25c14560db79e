"""Notices another program's firewall that drops what crosses Linux bridges, as Docker's does.

No rule of the agent's can override another table's drop, so it can only say so.
"""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import msgspec

from quantum.model.questions import Chain
from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches import programs, ruleset
from quantum_agents.switches.shield import PORT_GROUP

_FAMILIES = {"iptables": ("ip", "inet"), "ip6tables": ("ip6", "inet")}
_LEGACY = {"iptables": "ip_tables_names", "ip6tables": "ip6_tables_names"}
_REJECT = {"xt": {"type": "target", "name": "REJECT"}}
_OWN_PORTS = [
    {"match": {"op": "==", "left": {"meta": {"key": "iifgroup"}}, "right": PORT_GROUP}},
    {"accept": None},
]


class _Chain(TypedDict):
    family: str
    table: str
    name: str
    hook: NotRequired[str]
    policy: NotRequired[str]


class _Rule(TypedDict):
    expr: list[dict[str, Any] | str]


class _Item(TypedDict, total=False):
    chain: _Chain
    rule: _Rule


class _Listing(TypedDict):
    nftables: list[_Item]


class Firewalls:
    def __init__(self) -> None:
        self._bridges: Collection[str] = ()
        self._found: list[str] = []
        self._listings: dict[str, list[tuple[str, set[str]]]] = {}
        """What `_dropping` gave for each tool, when `others_changes` was `_listed_at`."""
        self._listed_at: object = None
        self.changed = False
        """Whether `problems` has a new answer."""

    def problems(self, bridges: Collection[str]) -> list[str]:
        """What the last audit found in the way. The next looks at these, which may end in `*`."""
        self._bridges, self.changed = bridges, False
        return self._found

    def audit(self, *, hooked: bool = False) -> None:
        """`hooked` is whether a bridge calls br_netfilter whatever the sysctls say."""
        before, self._found = self._found, self._obstacles(hooked)
        self.changed |= before != self._found

    def _obstacles(self, hooked: bool) -> list[str]:
        found = {}
        for tool in _tools(hooked) if self._bridges else ():
            for chain, passed in (*self._nft_chains(tool), *_legacy_chain(tool)):
                if blocked := sorted(name for name in self._bridges if name not in passed):
                    unhook = f"Run `sysctl net.bridge.bridge-nf-call-{tool}=0`, or have"
                    found[chain] = (
                        f"The chain {chain} drops what it does not know, and br_netfilter shows it "
                        f"guests' frames. {'Have' if hooked else unhook} the "
                        f"chain accept all that comes in by {' and '.join(blocked)}, as with "
                        f"`{' '.join(_accepting(tool, blocked[0]))}`."
                    )
        return list(found.values())

    def _nft_chains(self, tool: str) -> list[tuple[str, set[str]]]:
        if (others := ruleset.others_changes()) != self._listed_at:
            self._listings, self._listed_at = {}, others
        if tool not in self._listings:
            self._listings[tool] = list(_dropping(tool))
        return self._listings[tool]


def bridging(bridge: str, *, hooked: bool) -> list[Chain]:
    """The chains of other programs that see what crosses a bridge, and do not accept all of it."""
    tools = _tools(hooked)
    families = {"bridge", *(family for tool in tools for family in _FAMILIES[tool])}
    found = []
    for chain in _foreign_chains(families):
        family, table, name = place = chain["family"], chain["table"], chain["name"]
        rules = _rules_beside(chain)
        if bridge in set(map(_passed, rules)) or any(r["expr"] == _OWN_PORTS for r in rules):
            continue
        command: tuple[str, ...] = ("nft", "insert", "rule", *place, "iifname", bridge, "accept")
        if family == "bridge":
            command = ("nft", "insert", "rule", *place, "iifgroup", str(PORT_GROUP), "accept")
        elif family != "inet" and (table, name) == ("filter", "FORWARD"):
            # iptables cannot list a table that `nft` has changed.
            tool = "iptables" if family == "ip" else "ip6tables"
            command = _accepting(tool, bridge) if shutil.which(programs.path(tool)) else command
        found.append(_described(chain, command))
    for tool in tools:
        for name, passed in _legacy_chain(tool):
            if bridge not in passed:
                command = _accepting(f"{tool}-legacy", bridge)
                found.append(Chain(name=f"chain {name}", drops=True, command=command))
    return found


def forwarding() -> list[Chain]:
    """Other programs' forward chains, in a namespace that should have only the agent's."""
    return [
        _described(chain, ("nft", "delete", "table", chain["family"], chain["table"]))
        for chain in _foreign_chains({"ip", "ip6", "inet"})
    ]


def refusing(hook: str) -> set[str]:
    """The names of other programs' chains that drop by default, or whose table has a rule to."""
    return {
        _described(chain, ()).name
        for chain in _foreign_chains({"ip", "ip6", "inet", "bridge"}, hook)
        if chain.get("policy") == "drop" or any(map(_refuses, _rules_beside(chain)))
    }


def entering(udp_port: int, address: str) -> list[Chain]:
    """The chains that may refuse what comes to this UDP port, and do not accept it by number."""
    tool = "ip6tables" if ":" in address else "iptables"
    accept = "-I", "INPUT", "-p", "udp", "--dport", str(udp_port), "-j", "ACCEPT"
    found, wary = [], refusing("input")
    for chain in _foreign_chains(_FAMILIES[tool], "input"):
        family, table, name = place = chain["family"], chain["table"], chain["name"]
        command: tuple[str, ...] = ("nft", "insert", "rule", *place, "udp", "dport")
        command += str(udp_port), "accept"
        if family != "inet" and (table, name) == ("filter", "INPUT") and not programs.lack(tool):
            command = tool, *accept
        rules = _rules_beside(chain)
        accepting = (json.dumps(rule["expr"]) for rule in rules if {"accept": None} in rule["expr"])
        described = _described(chain, command)
        if described.name in wary and not re.search(rf"\b{udp_port}\b", " ".join(accepting)):
            found.append(described)
    legacy = _legacy_rules(tool)
    passed = any(str(udp_port) in rule and rule[-1] == "ACCEPT" for rule in legacy)
    if ["-P", "INPUT", "DROP"] in legacy and not passed:
        command = f"{tool}-legacy", *accept
        found.append(Chain(name=f"chain INPUT of {tool}-legacy", drops=True, command=command))
    return found


def _refuses(rule: Any) -> bool:
    return any("drop" in step or "reject" in step or step == _REJECT for step in rule["expr"])


def _foreign_chains(families: Collection[str], hook: str = "forward") -> Iterator[Any]:
    for chain in _listed("chain", "chains"):
        foreign = chain["family"] in families and not chain["table"].startswith("quantum_")
        if foreign and chain.get("hook") == hook:
            yield chain


def _rules_beside(chain: Any) -> list[Any]:
    """All those of its table, as it may jump to any of them."""
    return _listed("rule", "table", chain["family"], chain["table"])


def _described(chain: Any, command: tuple[str, ...]) -> Chain:
    name = f"chain {chain['name']} of table {chain['family']} {chain['table']}"
    return Chain(name=name, drops=chain.get("policy") == "drop", command=command)


def _accepting(tool: str, bridge: str) -> tuple[str, ...]:
    return tool, "-I", "FORWARD", "-i", bridge.replace("*", "+"), "-j", "ACCEPT"


def _tools(hooked: bool) -> list[str]:
    """Which of iptables and ip6tables are shown what crosses a bridge."""
    return [
        tool
        for tool in _FAMILIES
        if hooked or _read(f"/proc/sys/net/bridge/bridge-nf-call-{tool}") == ["1"]
    ]


def _dropping(tool: str) -> Iterator[tuple[str, set[str]]]:
    """Each chain that drops by default, and the devices from which it accepts everything."""
    for chain in _foreign_chains(_FAMILIES[tool]):
        if chain.get("policy") == "drop":
            name = f"{chain['name']} of the table {chain['family']} {chain['table']}"
            yield name, set(map(_passed, _rules_beside(chain)))


def _listed(kind: str, *what: str) -> list[Any]:
    # Some versions of nft cannot print all of iptables' rules.
    with suppress(ValueError, RecursionError, msgspec.ValidationError):
        listing = json.loads(programs.run("nft", "-t", "-j", "list", *what, fine=(0, 1)))
        items = msgspec.convert(listing, _Listing)["nftables"]
        return [item[kind] for item in cast(list[Any], items) if kind in item]
    return []


def _passed(rule: Any) -> str:
    """The device whose packets the rule accepts, whatever they are. Empty for any other rule."""
    steps = [step for step in rule["expr"] if "counter" not in step]
    if steps[-1:] != [{"accept": None}]:
        return ""
    names = set()
    for step in steps[:-1]:
        match = step.get("match") if isinstance(step, dict) else None
        if not isinstance(match, dict):
            return ""
        by_name = match.get("left") in ({"meta": {"key": "iifname"}}, {"meta": {"key": "oifname"}})
        names.add(str(match.get("right")) if by_name and match.get("op") == "==" else "")
    return names.pop() if len(names) == 1 else ""


def _legacy_chain(tool: str) -> Iterator[tuple[str, set[str]]]:
    if ["-P", "FORWARD", "DROP"] in (rules := _legacy_rules(tool)):
        passing = (rule for rule in rules if rule[2:3] + rule[4:] == ["-i", "-j", "ACCEPT"])
        yield f"FORWARD of {tool}-legacy", {rule[3].replace("+", "*") for rule in passing}


def _legacy_rules(tool: str) -> list[list[str]]:
    if "filter" in _read(f"/proc/net/{_LEGACY[tool]}"):
        with suppress(SwitchUnavailable):
            return [line.split() for line in programs.run(f"{tool}-legacy", "-S").splitlines()]
    return []


def _read(path: str) -> list[str]:
    try:
        return Path(path).read_text().split()
    except OSError:
        return []

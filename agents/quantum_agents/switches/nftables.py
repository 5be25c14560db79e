"""An nftables table that is changed by its differences, most often only to its sets' members."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from quantum_agents import repairs
from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches import programs, ruleset

Element = tuple[str, str]
"""The name of a set or a map, and a member as `nft` reads it."""
Chains = Mapping[str, Sequence[str]]
"""Each one's rules, by its name."""

_ELEMENTS = re.compile(r"(?<!\s)\s*elements = \{([^}]*)\}")
_SET = re.compile(r"(?:set|map) ([\w-]+) \{[^{}]*?" + _ELEMENTS.pattern)
_PART = re.compile(r"(?ms)^\t(\w+ [\w-]+) \{$(.*?)^\t\}")


class Table:
    """Nothing reaches the kernel before `commit`. The first replaces the table, if it differs."""

    def __init__(self, family: str, name: str, body: str) -> None:
        self._name = f"{family} {name}"
        self._body = body
        self._inherited = True
        """Whether the kernel may still have it as the last agent left it."""
        self._owned: dict[Hashable, frozenset[Element]] = {}
        self._owners: Counter[Element] = Counter()
        self._was_there: dict[Element, bool] = {}
        """For each element put or taken since the last commit, whether the kernel has it."""
        self._shape: tuple[Mapping[str, str], Chains] = {}, {}
        self._committed_shape: tuple[Mapping[str, str], Chains] = self._shape
        self._rules: dict[str, list[str]] | None = None
        """Its parts as `nft` lists them, but for those that were shaped since it last did."""
        self._audited: object = None
        """`others_changes` at the last audit that listed it."""

    @property
    def raised(self) -> bool:
        """Whether the kernel is known to have what was last committed."""
        return self._rules is not None

    @property
    def pending(self) -> bool:
        """Whether any element has been put or taken since."""
        return bool(self._was_there)

    def put(self, owner: Hashable, elements: Iterable[Element]) -> None:
        """Replace what an owner needs. An element stays for as long as any owner needs it."""
        old, new = self._owned.pop(owner, frozenset()), frozenset(elements)
        if new:
            self._owned[owner] = new
        for element in old ^ new:
            self._was_there.setdefault(element, element in self._owners)
            self._owners[element] += 1 if element in new else -1
            if not self._owners[element]:
                del self._owners[element]

    def shape(self, sets: Mapping[str, str], chains: Chains) -> None:
        """Replace the sets, given with their types, and the chains that are not in the body."""
        if (sets, chains) != self._shape:
            self._shape = sets, chains

    def commit(self, *others: "Table") -> None:
        """Any others are changed in the same transaction."""
        tables = (self, *others)
        known = [table._rules for table in tables]
        script = "".join(t._changes() if t.raised else t._unless_kept() for t in tables)
        for table in tables:
            table._rules, table._was_there = None, {}
        try:
            if script:
                ruleset.change(script)
        except SwitchUnavailable:
            if not any(known):
                raise
            self._note_damage()
            known = [None] * len(tables)
            ruleset.change("".join(table._whole() for table in tables))
        for table, rules in zip(tables, known, strict=True):
            if rules is None:
                rules = _parts(table._list("--terse", fine=(0,)))
            elif table._shape is not table._committed_shape:
                old, new = _shaped(*table._committed_shape), _shaped(*table._shape)
                rules = {
                    name: each for name, each in rules.items() if old.get(name) == new.get(name)
                }
                table._audited = None  # The next audit learns how nft lists the new parts.
            table._rules, table._committed_shape = rules, table._shape

    def remove(self) -> None:
        """Even one that an earlier agent left. It runs no program if the kernel has none."""
        self._rules, self._was_there = None, {}
        if ruleset.has_table(*self._name.split()):
            ruleset.change(self._deletion())

    def audit(self) -> None:
        if self._rules is None or self._was_there:
            return
        if (others := ruleset.others_changes()) == self._audited:
            return
        listing = self._list(fine=(0, 1))
        self._audited = others
        # Each version of nft prints members in its own way, so they are only counted.
        sizes = {name: members.count(",") + 1 for name, members in _SET.findall(listing)}
        wanted = Counter(name for name, _ in self._owners)
        found, shaped = _parts(listing), _shaped(*self._committed_shape)
        # Listing after each change would cost as much as all the rules. So new ones are counted.
        for name in shaped.keys() - self._rules.keys():
            is_whole = name.startswith("set ") or len(found.get(name, ())) == len(shaped[name])
            self._rules[name] = found[name] if is_whole and name in found else ["missing"]
        if found != self._rules or sizes != wanted:
            self._note_damage()
            self._rules = None

    def _note_damage(self) -> None:
        repairs.log.warning("Something changed the nftables table %s. Restoring it.", self._name)

    def _deletion(self) -> str:
        return f"table {self._name}\ndelete table {self._name}\n"

    def _whole(self) -> str:
        table = f"{self._deletion()}table {self._name} {{\n{self._body}\n}}\n"
        return table + "".join(self._growth({}, {})) + self._lines("add", self._owners)

    def _unless_kept(self) -> str:
        """Replacing a table, even by its twin, can drop a packet that is half-way through it.

        Only `nft` knows how it would list ours, so it is tried in a namespace that then vanishes.
        """
        script, inherited, self._inherited = self._whole(), self._inherited, False
        if not (inherited and (found := self._list(fine=(0, 1)))):
            return script
        trial = ("--net", "sh", "-c", '"$0" -f - && "$0" list ruleset', programs.path("nft"))
        with suppress(SwitchUnavailable):
            wanted = programs.run("unshare", *trial, text=script)
            if (_parts(found), _members(found)) == (_parts(wanted), _members(wanted)):
                return ""
        return script

    def _changes(self) -> str:
        before = self._was_there.items()
        gone = [each for each, was in before if was and each not in self._owners]
        come = [each for each, was in before if not was and each in self._owners]
        elements = self._lines("delete", gone) + self._lines("add", come)
        if (old := self._committed_shape) is self._shape:
            return elements
        return "".join((*self._growth(*old), elements, *self._shrinkage(*old)))

    def _growth(self, old_sets: Mapping[str, str], old_chains: Chains) -> Iterator[str]:
        sets, chains = self._shape
        for name in sets.keys() - old_sets.keys():
            yield f"add set {self._name} {name} {{ type {sets[name]}; }}\n"
        changed = [name for name, rules in chains.items() if old_chains.get(name) != rules]
        for name in changed:
            yield f"{'flush' if name in old_chains else 'add'} chain {self._name} {name}\n"
        for name in changed:
            yield from (f"add rule {self._name} {name} {rule}\n" for rule in chains[name])

    def _shrinkage(self, old_sets: Mapping[str, str], old_chains: Chains) -> Iterator[str]:
        sets, chains = self._shape
        gone = old_chains.keys() - chains.keys()
        for verb in ("flush", "delete"):  # One of them may jump to another.
            yield from (f"{verb} chain {self._name} {name}\n" for name in gone)
        yield from (f"delete set {self._name} {name}\n" for name in old_sets.keys() - sets.keys())

    def _lines(self, verb: str, elements: Iterable[Element]) -> str:
        members: dict[str, list[str]] = {}
        for name, member in elements:
            members.setdefault(name, []).append(member)
        return "".join(
            f"{verb} element {self._name} {name} {{ {', '.join(texts)} }}\n"
            for name, texts in members.items()
        )

    def _list(self, *options: str, fine: tuple[int, ...]) -> str:
        lines = len(self._owners) + sum(map(len, self._shape[1].values()))
        command = (*options, "list", "table", *self._name.split())
        return programs.run("nft", *command, fine=fine, lines=lines)


def _parts(listing: str) -> dict[str, list[str]]:
    """The lines of each set and chain, less elements. Those of the table itself have no name."""
    bare = _ELEMENTS.sub("", listing)
    parts = [*_PART.findall(bare), ("", _PART.sub("", bare))]
    return {name: [*filter(None, map(str.strip, text.splitlines()))] for name, text in parts}


def _members(listing: str) -> dict[str, set[str]]:
    return {name: {*map(str.strip, text.split(","))} for name, text in _SET.findall(listing)}


def _shaped(sets: Mapping[str, str], chains: Chains) -> dict[str, Sequence[str]]:
    return {
        **{f"set {name}": [kind] for name, kind in sets.items()},
        **{f"chain {name}": rules for name, rules in chains.items()},
    }

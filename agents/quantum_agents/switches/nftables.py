"""An nftables table whose rules are fixed, so that a change is only ever to its sets."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Iterable

from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches import programs

log = logging.getLogger(__name__)

Element = tuple[str, str]
"""The name of a set or a map, and a member as `nft` reads it."""

_ELEMENTS = re.compile(r"\s*elements = \{([^}]*)\}")
_SET = re.compile(r"(?:set|map) (\w+) \{[^{}]*?" + _ELEMENTS.pattern)


class Table:
    """Nothing reaches the kernel before `commit`, and the first replaces the table in one step."""

    def __init__(self, family: str, name: str, body: str) -> None:
        self._name = f"{family} {name}"
        self._body = body
        self._owned: dict[Hashable, frozenset[Element]] = {}
        self._owners: Counter[Element] = Counter()
        self._was_there: dict[Element, bool] = {}
        self._rules: str | None = None

    @property
    def raised(self) -> bool:
        """Whether the kernel is known to have what was last committed."""
        return self._rules is not None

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

    def commit(self) -> None:
        before, self._was_there = self._was_there, {}
        rules, self._rules = self._rules, None
        if rules is not None:
            gone = [each for each, was in before.items() if was and each not in self._owners]
            come = [each for each, was in before.items() if not was and each in self._owners]
            try:
                if gone or come:
                    _run(self._lines("delete", gone) + self._lines("add", come))
                self._rules = rules
                return
            except SwitchUnavailable:
                self._note_damage()
        table = f"table {self._name}"
        _run(f"{self._deletion()}{table} {{\n{self._body}\n}}\n{self._lines('add', self._owners)}")
        self._rules = _ELEMENTS.sub("", self._list(fine=(0,)))

    def remove(self) -> None:
        self._rules, self._was_there = None, {}
        _run(self._deletion())

    def audit(self) -> None:
        if self._rules is None or self._was_there:
            return
        listing = self._list(fine=(0, 1))
        # Each version of nft prints members in its own way, so they are only counted.
        sizes = {name: members.count(",") + 1 for name, members in _SET.findall(listing)}
        wanted = Counter(name for name, _ in self._owners)
        if _ELEMENTS.sub("", listing) != self._rules or sizes != wanted:
            self._note_damage()
            self._rules = None

    def _note_damage(self) -> None:
        log.warning("Something changed the nftables table %s. Restoring it.", self._name)

    def _deletion(self) -> str:
        return f"table {self._name}\ndelete table {self._name}\n"

    def _lines(self, verb: str, elements: Iterable[Element]) -> str:
        members: dict[str, list[str]] = {}
        for name, member in elements:
            members.setdefault(name, []).append(member)
        return "".join(
            f"{verb} element {self._name} {name} {{ {', '.join(texts)} }}\n"
            for name, texts in members.items()
        )

    def _list(self, fine: tuple[int, ...]) -> str:
        return programs.run("nft", "list", "table", *self._name.split(), fine=fine)


def _run(script: str) -> None:
    programs.run("nft", "-f", "-", text=script)

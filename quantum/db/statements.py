"""Compiles each statement once, to SQL that a driver can run as it is.

SQLAlchemy's own `execute` costs several times what SQLite does to run a short statement. So it
still writes the SQL and says how to convert each value, but is not asked again on every run.
"""

from collections import defaultdict, namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import chain, count, repeat
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Dialect, Executable

Values = Mapping[str, Any]
Columns = Iterable[tuple[str, Any]]
"""The name and the driver's type code of each column of a result."""


class Compiled:
    """For values with these names, and with lists of about these lengths."""

    def __init__(self, statement: Any, dialect: Dialect, values: Values) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=[*values])
        self.lists = [n for n, bind in compiled.binds.items() if bind.expanding and n in values]
        blanks = {name: [None] * _room(values[name]) for name in self.lists}
        state = compiled.construct_expanded_state(dict.fromkeys(values) | blanks)
        if dialect.positional:
            self.sql, self._names = state.statement, state.positiontup
        else:
            numbers: dict[str, str] = defaultdict(map("${}".format, count(1)).__next__)
            self.sql, self._names = state.statement % numbers, [*numbers]
        self._spread = [(name, state.parameter_expansion[name]) for name in self.lists]
        self._constants = {n: value for n, value in state.parameters.items() if n not in values}
        self._defaults = [(column.key, column.default) for column in compiled.insert_prefetch]
        lists = {each: name for name, all in state.parameter_expansion.items() for each in all}
        kinds = (compiled.binds[lists.get(name, name)].type for name in self._names)
        self._to_driver = _numbered(k.dialect_impl(dialect).bind_processor(dialect) for k in kinds)
        self.has_run = False
        self._dialect = dialect
        self._kinds = [column.type for column in getattr(statement, "exported_columns", ())]
        self._row: Callable[[Sequence[Any]], Any] | None = None

    def arguments(self, values: Values) -> list[Any]:
        given = {**self._constants, **values}
        for name, names in self._spread:
            if listed := [*values[name]]:
                given.update(zip(names, chain(listed, repeat(listed[-1])), strict=False))
        for name, default in self._defaults:
            given[name] = default.arg(None) if default.is_callable else default.arg
        arguments = [given[name] for name in self._names]
        for place, convert in self._to_driver:
            arguments[place] = convert(arguments[place])
        return arguments

    def rows(self, found: Iterable[Sequence[Any]], columns: Callable[[], Columns]) -> list[Any]:
        """The driver's rows as named tuples."""
        if self._row is None:
            self._row = self._row_maker(*zip(*columns(), strict=True))
        return [*map(self._row, found)]

    def _row_maker(
        self, names: tuple[str, ...], codes: tuple[Any, ...]
    ) -> Callable[[Sequence[Any]], Any]:
        make, dialect = partial(tuple.__new__, _row_class(names)), self._dialect
        typed = zip(self._kinds, codes, strict=True) if self._kinds else ()  # Text has no types.
        converters = _numbered(
            kind.dialect_impl(dialect).result_processor(dialect, code) for kind, code in typed
        )

        def converted(row: Sequence[Any]) -> Any:
            cells = [*row]
            for place, convert in converters:
                cells[place] = convert(cells[place])
            return make(cells)

        return converted if converters else make


_KNOWN: WeakKeyDictionary[Executable, dict[tuple[Any, ...], Compiled]] = WeakKeyDictionary()


def compiled(statement: Executable, dialect: Dialect, values: Values) -> Compiled:
    known = _KNOWN.get(statement) or _KNOWN.setdefault(statement, {})
    key: tuple[Any, ...] = (dialect.name, *values)
    found = known.get(key) or known.setdefault(key, Compiled(statement, dialect, values))
    if not found.lists:
        return found
    key += tuple(_room(values[name]) for name in found.lists)
    return known.get(key) or known.setdefault(key, Compiled(statement, dialect, values))


def _room(listed: Sequence[Any]) -> int:
    """An IN list repeats its last value up to a power of two, so that it has few forms."""
    return 1 << (len(listed) - 1).bit_length() if listed else 0


def _numbered(converters: Iterable[Any]) -> list[tuple[int, Callable[[Any], Any]]]:
    return [(place, each) for place, each in enumerate(converters) if each]


@cache
def _row_class(names: tuple[str, ...]) -> Any:
    return namedtuple("Row", names, rename=True)

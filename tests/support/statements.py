"""Sees the SQL that servers in this process run."""

from contextlib import contextmanager

from sqlalchemy import Engine, event


@contextmanager
def statements(wanted=lambda statement: True):
    """A list that grows meanwhile. `wanted` is called on the thread that runs the statement."""
    seen = []

    def note(connection, cursor, statement, *rest):
        if wanted(statement):
            seen.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        event.remove(Engine, "before_cursor_execute", note)

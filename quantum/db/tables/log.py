"""The change log, and those who read it."""

from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, Table, Text

from quantum.db.tables.columns import String, metadata, required

change_head = Table(
    "change_head",
    metadata,
    required("id", Integer, primary_key=True, autoincrement=False),
    required("seq", BigInteger),
)

changes = Table(
    "changes",
    metadata,
    required("seq", BigInteger, primary_key=True, autoincrement=False),
    required("at"),
    # Random, for each transaction. A restored log gives the same numbers again, but not these.
    required("mark", BigInteger),
    Column("request_id", String),
    Column("topic", String),
    Column("network_id", String),
    Column("port_id", String),
    Column("binding_id", String),
    Column("router_id", String),
    Column("group_id", String),
    Column("event", Text),
    Index(None, "topic", "seq"),
)

listeners = Table(
    "listeners",
    metadata,
    required("id", primary_key=True),
    required("seq", BigInteger),
    required("runner"),
    required("resyncs_asked", Integer),
    required("resyncs_done", Integer),
    required("error"),
)

holds = Table(
    "holds",
    metadata,
    required("binding_id", String, ForeignKey("bindings.id", ondelete="CASCADE"), primary_key=True),
    required("listener", primary_key=True),
    # True: the core's, until the listener has heard of the binding. False: the listener's own.
    required("until_heard", Boolean, primary_key=True),
    required("reason"),
)

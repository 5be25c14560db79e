"""What the busiest requests ask of the database, and the drivers that ask it."""

import threading
from contextlib import closing, suppress

import pytest
from sqlalchemy import Engine, bindparam, column, event, select, table, text
from sqlalchemy.exc import IntegrityError, ResourceClosedError

from quantum.db import engines, libpq
from quantum.db.database import Database

NOTES = table("notes", column("id"))
ADD = NOTES.insert()
AMONG = select(NOTES).where(NOTES.c.id.in_(bindparam("ids"))).order_by(NOTES.c.id)
PREPARED = text("SELECT name FROM pg_prepared_statements")


def count_statements(request):
    """With the commit, if there is one, but not what opens the transaction."""
    seen = []

    def note(connection, cursor, statement, *rest):
        if threading.current_thread().name.startswith(("read", "write")):
            seen.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        request()
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    return len(seen)


def test_the_busiest_requests_run_no_more_statements_than_they_must(common, store_kind):
    api, on = common.api, {"network_id": common.network("10.0.0.0/24")["id"]}
    port = api.create("port", on)
    requests = {
        "create": lambda: api.create("port", on),
        "bulk of 20": lambda: api.request("POST", "/ports", {"ports": [on] * 20}, reply=dict),
        "show": lambda: api.get("port", port["id"]),
        "list": lambda: api.list("port", **on),
    }
    create, read = {"sqlite": (15, 3), "postgresql": (15, 4)}[store_kind]
    expected = {"create": create, "bulk of 20": create + 19 * 3, "show": read, "list": read}
    assert {name: count_statements(request) for name, request in requests.items()} == expected


def test_a_bulk_gets_the_addresses_that_single_requests_would(common):
    def addresses(in_bulk):
        pools = [{"start": f"10.0.0.{n}", "end": f"10.0.0.{n + 2}"} for n in (2, 10)]
        network = common.network("10.0.0.0/24", subnet={"allocation_pools": pools})
        on = {"network_id": network["id"]}
        for cidr, version in (("10.1.0.0/24", 4), ("fd00::/64", 6)):
            common.api.create("subnet", on, cidr=cidr, ip_version=version)
        chosen = on | {"fixed_ips": [{"ip_address": "10.0.0.11"}]}
        bodies = [on, on, chosen, *[on] * 5]
        if in_bulk:
            ports = common.api.request("POST", "/ports", {"ports": bodies}, reply=dict)["ports"]
        else:
            ports = [common.api.create("port", body) for body in bodies]
        ports.append(common.api.create("port", on))
        free = common.sql(
            f"SELECT free FROM subnets WHERE network_id = '{network['id']}' ORDER BY position"
        )
        return [[each["ip_address"] for each in port["fixed_ips"]] for port in ports], free

    assert addresses(in_bulk=True) == addresses(in_bulk=False)


@pytest.fixture
def database(request, tmp_path, store_kind):
    url = engines.sqlite_url(tmp_path / "notes.db")
    if store_kind == "postgresql":
        url = engines.parse_url(request.getfixturevalue("postgres").new_database())
    with closing(Database(url)) as database:
        database.write(lambda tx: tx.run(text("CREATE TABLE notes (id integer PRIMARY KEY)")))
        database.write(lambda tx: tx.run_many(ADD, [{"id": n} for n in range(20)]))
        yield database


def among(database, ids):
    return database.read(lambda tx: [row.id for row in tx.all(AMONG, ids=ids)])


def test_a_list_of_any_length_matches_just_its_values(database):
    for length in (3, 0, 1, 2, 4, 5, 17, 3):
        assert among(database, [*range(length, 0, -1)]) == [*range(1, length + 1)]


def test_statements_still_run_after_a_failure_a_change_of_schema_and_many_others(
    database, monkeypatch
):
    """After the first two, psycopg drops every prepared statement if it has any of its own."""
    monkeypatch.setattr(libpq, "MOST_PREPARED", 5)
    for n in range(8):
        rows, other = [{"id": id} for id in range(100, 110)], text(f"SELECT {n}")
        with pytest.raises(IntegrityError):
            database.write(lambda tx, rows=rows: tx.run_many(ADD, [*rows, {"id": 1}]))
        database.write(lambda tx: tx.connection.exec_driver_sql("DROP TABLE IF EXISTS absent"))
        assert among(database, [1, 100]) == [1]
        assert database.read(lambda tx, other=other: [tx.scalar(other) for _ in range(2)]) == [n, n]
    if database.postgres:
        names = [row.name for row in database.read(lambda tx: tx.all(PREPARED))]
        assert 0 < len(names) <= 5
        assert all(name.startswith("quantum") for name in names)


def test_a_write_that_hides_a_failed_statement_is_acknowledged_only_if_it_is_kept(database):
    def work(tx):
        tx.run(ADD, id=100)
        with suppress(IntegrityError):
            tx.connection.execute(ADD.values(id=1))  # As a plugin runs it.

    if database.postgres:
        with pytest.raises(RuntimeError, match="cannot commit"):
            database.write(work)
    else:
        database.write(work)
    assert among(database, [100]) == ([] if database.postgres else [100])


def test_a_transaction_that_has_ended_runs_nothing(database):
    ended = database.write(lambda tx: tx)
    with pytest.raises(ResourceClosedError):
        ended.run(ADD, id=100)
    assert among(database, [100]) == []

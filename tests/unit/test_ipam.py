from ipaddress import ip_address, ip_network
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import func, select

from quantum.core import ipam
from quantum.db import engines, migrate, records
from quantum.db.database import Database
from quantum.db.tables import free_ranges
from quantum.model import Network, Pool, Subnet


class Undo(Exception):
    pass


@pytest.fixture(scope="module")
def on_subnet(tmp_path_factory):
    """Runs `work(tx, subnet)` on a new subnet, and rolls back."""
    database = Database(engines.sqlite_url(tmp_path_factory.mktemp("ipam") / "db"))
    database.write(lambda tx: migrate.upgrade(tx, {}))

    def run(cidr, spans, work):
        network = ip_network(cidr)
        pools = tuple(Pool(start=str(network[low]), end=str(network[high])) for low, high in spans)
        owner = {"id": "x", "project_id": "p"}
        subnet = Subnet(
            **owner, network_id="x", ip_version=network.version, cidr=cidr, allocation_pools=pools
        )

        def undone(tx):
            records.add(tx, Network(**owner, plugin="any"))
            records.add(tx, subnet)
            ipam.set_pools(tx, subnet)
            raise Undo(work(tx, subnet))

        with pytest.raises(Undo) as result:
            database.write(undone)
        return result.value.args[0]

    yield run
    database.close()


STEPS = st.lists(
    st.tuples(st.sampled_from(["next", "take", "free"]), st.integers(0, 15)), max_size=60
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    steps=STEPS, cidr=st.sampled_from(["0.0.0.0/28", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fff0/124"])
)
def test_it_agrees_with_a_plain_list(on_subnet, steps, cidr):
    """The next address is the lowest rested one, or failing that the one freed longest ago."""
    network, in_pools = ip_network(cidr), {*range(6), *range(9, 16)}

    def work(tx, subnet):
        used, turns = set(), dict.fromkeys(in_pools, 0)
        for verb, n in [*steps, *[("next", 0)] * 14]:
            if verb == "next":
                expected = min(turns, key=lambda n: (turns[n], n), default=None)
                assert ipam.take_next(tx, subnet) == (
                    None if expected is None else str(network[expected])
                )
                used.add(expected), turns.pop(expected, None)
            elif verb == "take" and n not in used:
                ipam.take(tx, subnet, str(network[n]))
                used.add(n), turns.pop(n, None)
            elif verb == "free" and n in used:
                ipam.give_back(tx, subnet, str(network[n]))
                used.remove(n)
                if n in in_pools:
                    last = turns[n] = max(turns.values(), default=0) + 1
                    turns = {n: turn if turn > last - 3 else 0 for n, turn in turns.items()}

    with patch.object(ipam, "REST", 3):
        on_subnet(cidr, [(0, 5), (9, 15)], work)


def test_churn_on_a_huge_subnet_reuses_nothing_soon_and_stores_little(on_subnet):
    def work(tx, subnet):
        seen = []
        for _ in range(300):
            seen.append(ipam.take_next(tx, subnet))
            ipam.give_back(tx, subnet, seen[-1])
        assert all(address not in seen[max(0, n - 20) : n] for n, address in enumerate(seen))
        return tx.scalar(select(func.count()).select_from(free_ranges))

    with patch.object(ipam, "REST", 20):
        assert on_subnet("fd00::/64", [(1, -1)], work) <= 23


def test_the_work_is_the_same_whatever_the_size_or_fill(on_subnet):
    """Counted in SQLite's own instructions, which no other load disturbs."""

    def cost_after(holes):
        def work(tx, subnet):
            start = ip_address(subnet.allocation_pools[0].start)
            for n in range(holes):
                ipam.take(tx, subnet, str(start + 2 * n + 10))
            steps, driver = [], tx.connection.connection.driver_connection
            driver.set_progress_handler(lambda: steps.append(1), 1)
            ipam.give_back(tx, subnet, ipam.take_next(tx, subnet))
            ipam.take(tx, subnet, str(start + 5))
            driver.set_progress_handler(None, 1)
            return len(steps)

        return work

    cases = [("10.0.0.0/24", 1), ("10.0.0.0/24", 1), ("10.0.0.0/8", 2000), ("fd00::/64", 2000)]
    _, small, *large = (on_subnet(cidr, [(2, -2)], cost_after(holes)) for cidr, holes in cases)
    assert 0 < max(large) <= small * 1.1

"""What is made of a lease file, in the cases that take too long or are too rare to wait for."""

import os
import time

import pytest

from quantum_agents.dhcp.book import Book, Owner

MAC = "fa:16:3e:00:00:05"
OWNERS = dict.fromkeys(["10.0.0.5", "fd10::5"], Owner("port", MAC))


@pytest.fixture
def book(tmp_path):
    book = Book(tmp_path, 300)
    book.read()
    book.assign(OWNERS)
    return book


def four(expires_in):
    return f"{int(time.time()) + expires_in} {MAC} 10.0.0.5 * *\n"


def six(expires_in):
    return f"duid 00:02\n{int(time.time()) + expires_in} 7 fd10::5 * 00:03:00:01\n"


def news(book, text, seconds_ago=1):
    """Each report's address, and whether it is of a release."""
    book.path.write_text(text)
    os.utime(book.path, (time.time() - seconds_ago,) * 2)
    book.read()
    return [(lease.ip_address, lease.lifetime == 0) for lease in book.news()]


def test_a_lease_that_runs_out_is_no_release(book):
    assert news(book, four(-10), seconds_ago=310) == [("10.0.0.5", False)]
    assert news(book, "") == []


def test_a_file_that_is_being_written_releases_nothing(book):
    line = four(300)
    assert news(book, line, seconds_ago=5) == [("10.0.0.5", False)]
    assert news(book, line[:-9], seconds_ago=-0.1) == []
    assert book.stirred
    assert news(book, line) == []
    assert not book.stirred


def test_a_port_has_released_only_when_it_holds_no_address(book):
    kept = four(300)
    news(book, kept + six(300), seconds_ago=5)
    assert news(book, kept, seconds_ago=3) == [("10.0.0.5", False)]
    assert news(book, "") == [("10.0.0.5", True)]


def test_a_lease_given_while_the_agent_was_away_is_dated_and_is_its_former_owners(book, tmp_path):
    book.path.write_text(six(200))
    later = Book(tmp_path, 300)
    later.read()
    (lease,) = later.news()
    assert (round(lease.seconds_ago, -1), lease.lifetime) == (100, 300)

    later.assign({"fd10::5": Owner("next", "fa:16:3e:00:00:06")})
    assert [held.address for held in later.stale] == ["fd10::5"]
    assert "fd10::5" not in later.rebuilt(b"\0\2")

from pathlib import Path
from unittest.mock import patch

import pytest

from quantum.errors import ConfigError
from quantum.model.hoststate import HostState
from quantum_agents.store import Store
from tests.agent.samples import network, port, update


def record(store, state, *updates):
    for each in updates:
        state = state.updated(each)
        store.record(state, each)
    return state


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path, "host1")


@pytest.fixture
def state(store):
    whole = update(complete=True, networks=[network()], ports=[port(1)])
    return record(store, HostState(), whole, update(ports=[port(2)], removed_ports=[port(1).id]))


def test_what_was_recorded_is_read_back_with_no_flush(store, state, tmp_path):
    assert Store(tmp_path, "host1").read() == state
    assert list(state.ports) == [port(2).id]
    assert store.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["format", "state.jsonl"])
def test_a_newer_agents_folder_is_refused_and_left_as_it_is(tmp_path, name):
    newer = {"format": b"2\n", "state.jsonl": b'{"format":2}\n'}[name]
    (tmp_path / name).write_bytes(newer)
    with pytest.raises(ConfigError, match=r"newer agent.*format 2.*up to 1"):
        Store(tmp_path, "host1").open()
    assert {path.name for path in tmp_path.iterdir()} == {name, "agent.lock"}
    assert (tmp_path / name).read_bytes() == newer


def test_the_draft_of_an_agent_that_died_while_saving_is_cleared(store, state, tmp_path):
    with patch.object(Path, "replace"), patch.object(Path, "unlink"):
        record(store, state, update(complete=True))
    assert len([*tmp_path.iterdir()]) == 2
    assert Store(tmp_path, "host1").open() == state
    assert {path.name for path in tmp_path.iterdir()} == {"agent.lock", "format", "state.jsonl"}


def test_the_folder_says_which_format_it_has(tmp_path):
    Store(tmp_path, "host1").open()
    assert (tmp_path / "format").read_text() == "1\n"


def test_no_file_is_unknown_rather_than_empty(store):
    assert (store.read(), store.problem) == (None, "")


def test_an_append_that_a_crash_cut_short_is_dropped(store, state):
    record(store, state, update(ports=[port(3)]))
    store.path.write_bytes(store.path.read_bytes()[:-9])
    assert store.read() == state


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: b"",
        lambda raw: raw[:60],
        lambda raw: b"\0" * len(raw),
        lambda raw: b"{}\n",
        lambda raw: b'{"format":1,"host":"host1","state":{}}\n',
        lambda raw: b"[" * 100_000 + b"\n",
        lambda raw: raw.replace(b'"ports"', b'"ptors"', 1),
        lambda raw: raw.replace(b"removed_ports", b"\xff"),
        lambda raw: raw.replace(b"host1", b"\xff"),
    ],
)
def test_damage_is_never_read_as_a_state_and_the_next_one_mends_it(store, state, damage):
    store.path.write_bytes(damage(store.path.read_bytes()))
    assert store.read() is None
    assert str(store.path) in store.problem
    state = record(store, state, update(ports=[port(3)]))
    assert (store.read(), store.problem) == (state, "")


def test_a_host_that_changed_its_name_is_stopped_from_dropping_its_guests(state, tmp_path):
    with pytest.raises(ConfigError, match="host = host1"):
        Store(tmp_path, "host1.example.org").read()


def test_the_file_does_not_grow_for_ever(store, state):
    state = record(store, state, *[update(ports=[port(2)])] * 1000)
    assert store.flush()
    assert store.path.read_bytes().count(b"\n") == 1
    assert store.read() == state


def test_a_state_that_cannot_be_saved_is_a_problem_until_it_can(store, state):
    store.path.unlink()
    store.path.mkdir()
    state = record(store, state, update(ports=[port(3)]))
    assert not store.flush()
    assert "Cannot save" in store.problem
    store.path.rmdir()
    assert store.flush()
    assert (store.read(), store.problem) == (state, "")


def test_a_state_that_cannot_be_saved_leaves_no_older_one(store, state, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("quantum_agents.store.write_atomically", full)
    record(store, state, update(complete=True, networks=[network()], ports=[port(3)]))
    assert "No space left" in store.problem
    assert store.read() is None


def test_another_switch_is_refused_while_networks_are_carried(store, state, tmp_path):
    with pytest.raises(ConfigError, match="ovs br0 could not remove"):
        Store(tmp_path, "host1", "ovs br0").read()
    record(store, state, update(complete=True))
    assert Store(tmp_path, "host1", "ovs br0").read().ports == {}

"""A host words its own mends, and an admin pastes them into a shell on another machine."""

import subprocess

import pytest

from quantum.core.why.findings import on_host

SSH = 'ssh() { shift; sh -c "$*"; }'  # As the real one does, on the host.


@pytest.mark.parametrize("word", ["qb*", "a b", "it's", '"$(echo x)"', "`echo x`", "a\\", "; echo"])
def test_a_word_reaches_the_host_as_it_is(word):
    script = f"{SSH}; {on_host('host1', ['printf', '%s', word])}"
    assert subprocess.check_output(["sh", "-c", script], text=True) == word


@pytest.mark.parametrize("first", ["-oProxyCommand=true", "\n-Fconfig", ""])
def test_a_host_cannot_give_options_to_the_admins_ssh(first):
    assert on_host("host1", [first, "-v"]) == ""

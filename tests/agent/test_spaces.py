"""Services' namespaces, while another program changes them."""

import sys

import pytest

# It runs on the host, as a namespace's name and /proc must be the host's.
_FLUSHED_WHILE_LOADING = """
import sys
from quantum_agents.layouts import Layout, Table
from quantum_agents.spaces import Space

class Disturbed(Space):
    def nft(self, *lines):
        super().nft(*lines)
        if disturbing:
            self.run("nft", "flush", "ruleset")

layout = Layout(tables=(Table(family="inet", name="quantum_test", body="chain kept {}"),))
space, disturbing = Disturbed("quantum-test"), False
try:
    if sys.argv[1] == "again":
        space.apply(layout)
    disturbing = True
    space.apply(layout)
    print(space.damage())
    disturbing = False
    space.apply(layout)
    print(space.damage() or "whole", "kept" in space.run("nft", "list", "ruleset"))
finally:
    space.remove()
"""


@pytest.mark.parametrize("time", ["first", "again"])
def test_a_flush_that_comes_while_rules_are_loaded_is_noticed(host, time):
    said = host.run(sys.executable, "-c", _FLUSHED_WHILE_LOADING, time).stdout
    assert said.splitlines() == ["its nftables rules were changed", "whole True"]

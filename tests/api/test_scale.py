"""What keeps the server's work in step with the change, and the benchmark that measures it."""

import asyncio

from benchmarks import scale
from benchmarks.scale.blocks import Shape


def test_the_simulated_cloud_runs_and_every_host_ends_in_step(tmp_path, postgres):
    shape = Shape(hosts=8, network_hosts=2, spread=4, projects=2, guests=4)
    work = scale.measure(tmp_path, postgres, shape, pairs=4, rounds=1, idle_seconds=0)
    figures = asyncio.run(work)
    assert (figures.agents, figures.networks) == (10, 16)
    assert (figures.small.ports, figures.large.ports) == (16, 64)
    assert [storm.errors for storm in figures.storms.values()] == [0, 0, 0]
    assert len(scale.as_report(figures).verdicts) == 6

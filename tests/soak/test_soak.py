"""Random calls and faults in a lab. docs/development.md says how to run it for longer."""

import random
import time

import pytest

from quantum.lab import kernel
from tests.soak.run import Soak

SEED = 1


@pytest.mark.timeout(0)  # It may be asked to run for hours. Each of its waits has a deadline.
@pytest.mark.parametrize("switch_name", kernel.SWITCHES)
def test_soak(new_lab, request, switch_name):
    seed, steps, minutes = map(request.config.getoption, ("--seed", "--steps", "--minutes"))
    if seed is None:
        seed = random.randrange(10**6) if steps or minutes else SEED
    print(f"The seed is {seed}.")
    lab = new_lab(switch=switch_name, hosts=3, network_hosts=["host2", "host3"])
    deadline = time.monotonic() + minutes * 60
    soak = Soak(lab, seed)
    try:
        with soak:
            soak.round()
            while soak.steps < steps or time.monotonic() < deadline:
                soak.round()
            soak.end()
    except BaseException as error:
        again = f"-k {switch_name} --seed {seed} --steps {soak.steps}"
        error.add_note(f'To take the same steps again: make soak ARGS="{again}"')
        raise
    print(
        f"{soak.steps} steps. {soak.paths[True]} paths worked, {soak.paths[False]} were shut, and "
        f"{soak.watcher.heard} marked packets stayed in their projects."
    )
    assert all([*soak.paths.values(), soak.watcher.heard])

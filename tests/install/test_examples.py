"""Each example is a distribution of its own: build it, install it, and run its tests."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import environment

EXAMPLES = sorted(
    path.parent for path in Path(__file__).parents[2].glob("examples/*/pyproject.toml")
)


def test_there_are_examples():
    assert {"project_blocks", "trunk_keeper"} <= {example.name for example in EXAMPLES}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_installs_and_passes_its_tests(example, tmp_path):
    copy, site = shutil.copytree(example, tmp_path / "source"), tmp_path / "site"
    for module, *arguments in [
        ("pip", "install", "--quiet", "--no-deps", "--target", site, copy),
        ("pytest", "-q", f"--basetemp={tmp_path / 'inner'}", "tests"),
    ]:
        done = subprocess.run(
            [sys.executable, "-m", module, *arguments],
            cwd=copy,
            env=environment(PYTHONPATH=site),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

"""docs/drivers.md's own files and commands lead to an installed driver that passes the contract."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.servers import environment

PAGE = (Path(__file__).parents[2] / "docs/drivers.md").read_text()


def test_the_page_makes_a_driver(tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    files = dict(re.findall(r"^`(\S+\.(?:toml|py))` .*?^```\w+\n(.*?)^```", PAGE, re.M | re.S))
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)

    # The driver goes in a folder of the test's own, not in this environment.
    more = {"pip": ["--no-deps", "--target", site], "pytest": [f"--basetemp={tmp_path / 'inner'}"]}
    said = {}
    for line in re.search(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)[1].splitlines():
        program, *arguments = shlex.split(line, comments=True)
        done = subprocess.run(
            [sys.executable, "-m", program, *arguments, *more.get(program, [])],
            cwd=project,
            env=environment(PYTHONPATH=site),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        said[program] = done.stdout
    assert re.search(r"\d+ passed", said["pytest"])
    assert re.search(r"tinyvm .*Plugs the guests", said["quantum"])

import subprocess
import sys
from pathlib import Path


def test_plain_pytest_leaves_this_folder_out():
    found = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "-qq", "--ignore-glob=tests/[!cu]*"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    ).stdout
    assert "tests/unit/" in found
    assert "tests/compat/" not in found

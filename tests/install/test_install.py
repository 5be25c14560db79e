"""Quantum as a user gets it: installed by pip, far from the checkout. Needs a package index."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from quantum.client import Client

CHECKOUT = Path(__file__).parents[2]
PACKAGES = {
    "quantum": "quantum",
    "plugins/quantum_plugins": "quantum_plugins",
    "vif_drivers/quantum_vif_drivers": "quantum_vif_drivers",
    "agents/quantum_agents": "quantum_agents",
    "etc": "quantum_etc",
}


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("QUANTUM_", "GIT_", "PYTHON"))]:
        if not name.startswith("GIT_SSL"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("QUANTUM_LAB", str(tmp_path / "lab"))


@pytest.fixture
def repository(tmp_path):
    """The working tree as a commit, so that edits are tested before they are committed."""
    path = tmp_path / "quantum.git"
    run("git", "init", "--bare", path)
    git = ("git", f"--git-dir={path}", f"--work-tree={CHECKOUT}")
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=Test", "-c", "user.email=test@invalid", "commit", "-m", "Snapshot")
    return path


def test_a_wheel_built_from_the_sdist_is_complete_and_runs(repository, tmp_path):
    source = tmp_path / "source"
    run("git", "clone", repository, source)
    wanted = {
        f"{package}/{file}"
        for folder, package in PACKAGES.items()
        for file in run("git", "-C", source / folder, "ls-files").splitlines()
    }
    run(sys.executable, "-m", "build", "--outdir", "dist", source)  # An sdist, then its wheel.
    (wheel,) = Path("dist").glob("*.whl")

    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == wanted
    assert {"quantum_etc/server.conf", "quantum_etc/agent.conf"} <= held
    assert {f"{name}/py.typed" for name in PACKAGES.values() if name != "quantum_etc"} <= held
    assert any(name.startswith("quantum/db/migrations/versions/") for name in held)

    quantum = install(wheel, tmp_path / "venv")
    check_server(quantum, tmp_path / "state")
    check_lab(quantum)


def test_an_install_from_a_git_url_runs(repository, tmp_path):
    quantum = install(f"git+{repository.as_uri()}", tmp_path / "venv")
    check_server(quantum, tmp_path / "state")
    check_lab(quantum)


def install(requirement, venv):
    """Make a fresh environment that holds only the requirement, and return its `quantum`."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement)
    assert Path(run(python, "-c", "import quantum; print(quantum.__file__)")).is_relative_to(venv)
    return venv / "bin" / "quantum"


def check_server(quantum, state):
    command = [quantum, "server", "--state-dir", state, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())
            assert url, "the server did not start"
            with Client(url[0], (state / "admin.token").read_text()) as api:
                made = api.create("network", name="red")
                assert made["provider:network_type"] == "vlan"
                assert [network["id"] for network in api.list("network")] == [made["id"]]
        finally:
            server.terminate()


def check_lab(quantum):
    run(quantum, "lab", "up", "--hosts", "2")
    try:
        run(quantum, "lab", "network", "red", "10.0.0.0/24")
        run(quantum, "lab", "boot", "a", "--host", "host1")
        address = run(quantum, "lab", "boot", "b", "--host", "host2").strip()
        run(quantum, "lab", "exec", "a", "--", "ping", "-c", "1", "-w", "30", address)
    finally:
        run(quantum, "lab", "down")
    assert not Path(os.environ["QUANTUM_LAB"]).exists()


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout

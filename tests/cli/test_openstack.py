"""The stock `openstack` program. tests/compat has all of its commands, the SDK and OpenTofu."""

import subprocess
import sys
from pathlib import Path

from tests.support.servers import ServerProcess, environment, quantum


def test_the_servers_clouds_file_is_all_that_it_needs_even_with_tls(tmp_path):
    quantum("cert", "create", "localhost", "--state-dir", tmp_path / "state")
    with ServerProcess(tmp_path) as server:
        cloud = {"OS_CLIENT_CONFIG_FILE": server.state / "clouds.yaml", "OS_CLOUD": "quantum"}
        program = Path(sys.executable).with_name("openstack")
        done = subprocess.run(
            [program, "network", "create", "web", "--project", "blue"],
            env=environment(**cloud, HOME=tmp_path),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        made = [(each["name"], each["project_id"]) for each in server.api.list("network")]
        assert made == [("web", "blue")]

"""OpenTofu and its OpenStack provider, on a server with default settings and no hosts."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.routing import public
from tests.support.servers import Cloud, environment

CHECKOUT = Path(__file__).parents[2]
INSTALLER = CHECKOUT / "scripts/get-opentofu.sh"
KINDS = ("network", "subnet", "router", "port", "floatingip", "security_group")


@pytest.fixture
def cloud(tmp_path):
    with Cloud(tmp_path / "state", "[quotas]") as cloud:  # The usual ones, not the tests' own.
        yield cloud


@pytest.fixture
def tofu(tmp_path, cloud):
    """Runs the example as a member, by a copy of the server's clouds.yaml."""
    installed = Path(subprocess.check_output([INSTALLER], text=True).strip())
    work = tmp_path / "work"
    work.mkdir()
    shutil.copy(CHECKOUT / "examples/opentofu/main.tf", work)

    # conda-forge files the provider under a former name.
    mirror = tmp_path / "mirror/registry.opentofu.org/terraform-provider-openstack/openstack"
    shutil.copytree(next(installed.glob("plugins/*/*/openstack")), mirror, copy_function=link)
    # With a mirror and no `direct` block, it asks no registry.
    settings = f'provider_installation {{\n  filesystem_mirror {{ path = "{tmp_path}/mirror" }}\n}}'
    (tmp_path / "tofurc").write_text(settings)
    clouds = (cloud.folder / "clouds.yaml").read_text()
    (work / "clouds.yaml").write_text(clouds.replace(cloud.admin_token, cloud.token("blue")))
    env = {name: value for name, value in environment().items() if not name.startswith("TF_")}
    env |= {"OS_CLOUD": "quantum", "HOME": tmp_path, "TF_CLI_CONFIG_FILE": tmp_path / "tofurc"}
    env |= {"CHECKPOINT_DISABLE": "1", "TF_INPUT": "0", "NO_PROXY": "*"}

    def tofu(line):
        command = [installed / "bin/tofu", *line.split(), "-no-color"]
        done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr or done.stdout
        return done.stdout

    return tofu


def link(source, target):
    Path(target).symlink_to(source)


def test_apply_plan_change_and_destroy(cloud, tofu):
    def owned():
        found = {kind: cloud.api.list(kind, project_id="blue") for kind in KINDS}
        found["security_group"] = [g for g in found["security_group"] if g["name"] != "default"]
        return found

    public(cloud, name="public")
    tofu("init")
    applied = tofu("apply -auto-approve")
    made = owned()
    (floating,), (group,), (router,) = made["floatingip"], made["security_group"], made["router"]
    port = cloud.api.get("port", floating["port_id"])
    assert (port["security_groups"], floating["router_id"]) == ([group["id"]], router["id"])
    assert f'address = "{floating["floating_ip_address"]}"' in applied
    assert 443 in [rule["port_range_min"] for rule in group["security_group_rules"]]
    assert "No changes." in tofu("plan -detailed-exitcode")

    assert "0 added, 5 changed, 0 destroyed" in tofu("apply -auto-approve -var name=www")
    assert [(each["name"], each["tags"]) for each in owned()["network"]] == [("www", ["www"])]

    tofu("destroy -auto-approve")
    assert owned() == {kind: [] for kind in KINDS}
    assert cloud.api.list("port") == []


def test_an_admin_sets_a_quota(cloud, tofu, tmp_path):
    work = tmp_path / "work"
    shutil.copy(cloud.folder / "clouds.yaml", work)
    preamble = (work / "main.tf").read_text().partition("variable ")[0]
    quota = 'project_id = "blue"\nnetwork = 7\nrbac_policy = 2'
    (work / "main.tf").write_text(
        f'{preamble}resource "openstack_networking_quota_v2" "blue" {{\n{quota}\n}}'
    )
    tofu("init")
    tofu("apply -auto-approve")
    assert cloud.api.get("quota", "blue")["network"] == 7
    assert "No changes." in tofu("plan -detailed-exitcode")


def test_the_installer_says_what_it_lacks(tmp_path):
    for name in ("bash", "basename", "dirname", "realpath", "mkdir", "flock"):
        (tmp_path / name).symlink_to(shutil.which(name))
    env = {"PATH": tmp_path, "XDG_CACHE_HOME": tmp_path}
    done = subprocess.run([INSTALLER], env=env, capture_output=True, text=True)
    assert (done.returncode, "micromamba is not installed" in done.stderr) == (1, True)

"""The manual has every setting, variable and command, and no link that leads nowhere."""

import re
from pathlib import Path

import click
import pytest

from quantum import loader
from quantum.cli.main import main
from quantum.core.metadata.settings import MetadataSettings
from quantum.core.webhooks.settings import WebhookSettings
from quantum.model.quotas import QuotaSettings
from quantum.server.settings import ServerSettings
from quantum_agents.dhcp.settings import DhcpSettings
from quantum_agents.settings import AgentSettings

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
CONFIGURATION = CHECKOUT / "docs/configuration.md"
PRODUCT = ("quantum", "agents", "plugins", "vif_drivers")


def files(*folders, pattern="*.py"):
    return [path for folder in folders for path in (CHECKOUT / folder).rglob(pattern)]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def first_column(page, heading):
    """What is set as code in the first column of the tables under a heading."""
    found = re.search(rf"(?ms)^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", prose(page))
    assert found, f"{page.name} has no heading {heading}"
    rows = re.findall(r"(?m)^\|(.*?) \|(?=.*\n(?!\|-))", found[1])
    return set(re.findall(r"`(.+?)`", " ".join(rows)))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def sections():
    found = {
        "server": ServerSettings,
        "quotas": QuotaSettings,
        "metadata": MetadataSettings,
        "webhooks": WebhookSettings,
        "agent": AgentSettings,
        "dhcp": DhcpSettings,
    }
    source = "".join(path.read_text() for path in files(*PRODUCT))
    assert set(re.findall(r'\.section\("(\w+)"', source)) == set(found)
    for group in ("plugins", "listeners", "switches", "vif_drivers"):
        for name, entry in loader.installed(f"quantum.{group}").items():
            if entry.dist.name == "quantum-net":
                found[name] = entry.load().Settings
    return found


def commands(group, context):
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group) and name != "lab":
            yield from (f"{name} {verb}" for verb in commands(command, context))
        else:
            yield name


def test_it_has_each_setting_and_no_other():
    real = {name: set(kind.__struct_fields__) for name, kind in sections().items()}
    real = {name: keys for name, keys in real.items() if keys}
    assert {"basic_vlan", "nova", "ovs", "esx"} < real.keys()
    assert {name: first_column(CONFIGURATION, f"`[{name}]`") for name in real} == real


def test_it_has_each_environment_variable_and_no_other():
    source = "".join(path.read_text() for path in files(*PRODUCT))
    read = set(
        re.findall(r"(?:getenv\(|os\.environ\[|os\.environ\.get\(|envvar=)['\"](\w+)", source)
    )
    assert first_column(CONFIGURATION, "Environment variables") == read


def test_it_has_each_command_and_no_other():
    context = click.Context(main)
    assert first_column(CONFIGURATION, "Commands") == set(commands(main, context))
    of_the_lab = {usage.split()[0] for usage in first_column(CHECKOUT / "docs/lab.md", "Commands")}
    assert of_the_lab == set(commands(main.get_command(context, "lab"), context))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_one_place(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchors(target).count(anchor) != 1):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    index = PAGES[0].read_text().partition("## Documentation")[2]
    assert set(re.findall(r"docs/([\w-]+\.md)", index)) == {page.name for page in PAGES[1:]}


def test_the_pages_that_the_code_names_are_there():
    named = files(*PRODUCT, "benchmarks") + files("scripts", pattern="*.sh")
    named += files("etc", pattern="*.conf") + files("etc", pattern="*.service")
    lost = [
        (path.name, page)
        for path in named
        for page in re.findall(r"docs/[\w-]+\.md", path.read_text())
        if not (CHECKOUT / page).exists()
    ]
    assert not lost

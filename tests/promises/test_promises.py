"""What users rely on changes only on purpose, is in the docs, and is enough for what ships."""

import ast
import inspect
import re

import pytest

from tests.promises.listings import FOLDER, LISTINGS, MODULES, exported, members

ROOT = FOLDER.parents[1]


@pytest.mark.parametrize("file", LISTINGS)
def test_the_listing_is_true(file):
    assert list(LISTINGS[file]()) == (FOLDER / file).read_text().splitlines(), (
        "A line that is lost or changed may break users, and a new one is a new promise. If you "
        "mean it, run: .venv/bin/python -m tests.promises.listings"
    )


def test_the_docs_name_all_that_is_public():
    pages = [(ROOT / f"docs/{page}.md").read_text() for page in ("python", "plugins", "drivers")]
    code = re.findall(r"```.*?```|`[^`]+`", "".join(pages), re.DOTALL)
    named = set(re.findall(r"\w+", " ".join(code)))
    missing = [
        f"{name}: {each}"
        for _, name, value in exported()
        for each in [name, *(members(value) if inspect.isclass(value) else ())]
        if each not in named and not each.startswith("_")
    ]
    assert missing == []


def test_plugins_drivers_and_examples_import_only_what_is_public():
    public = {*MODULES, *(f"{module}.{name}" for module, name, _ in exported())}
    folders = ("plugins", "vif_drivers", "examples")
    used = {
        (name, str(file.relative_to(ROOT)))
        for folder in folders
        for file in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        for name in _imported(node)
        if name.partition(".")[0] == "quantum"
    }
    assert used
    assert {(name, file) for name, file in used if name not in public} == set()


def _imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{each.name}" for each in node.names]
    return [each.name for each in node.names] if isinstance(node, ast.Import) else []

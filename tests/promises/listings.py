"""Lists what a release promises. `python -m tests.promises.listings` rewrites the files here."""

import ast
import inspect
from functools import cache
from importlib import import_module
from importlib.metadata import distribution, entry_points
from pathlib import Path
from typing import Literal, get_args, get_origin

import click
import msgspec

from quantum.core.metadata.settings import MetadataSettings
from quantum.core.webhooks.settings import WebhookSettings
from quantum.model.quotas import QuotaSettings
from quantum.server.settings import ServerSettings
from quantum_agents.dhcp import DhcpSettings
from quantum_agents.settings import AgentSettings

FOLDER = Path(__file__).parent
MODULES = [
    f"quantum.{m}" for m in ("client", "errors", "model", "plugin", "testing", "vif", "wsgi")
]
_SPECIAL = ("__init__", "__enter__", "__exit__", "_")  # The last is a dataclass's KW_ONLY.
_SECTIONS = {
    "agent": AgentSettings,
    "dhcp": DhcpSettings,
    "metadata": MetadataSettings,
    "quotas": QuotaSettings,
    "server": ServerSettings,
    "webhooks": WebhookSettings,
}


def exported():
    """Each public name, with its module and its value."""
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield module.__name__, name, getattr(module, name)


def members(kind):
    """A class's public members, as its source has them: `inspect` words them by Python's version.

    Those of a base that is not public count as its own.
    """
    public = [value for _, _, value in exported()]
    ours = [base for base in kind.__mro__ if base.__module__.startswith("quantum.")]
    found = {}
    for base in reversed([base for base in ours if base is kind or base not in public]):
        for node in _definition(base).body:
            found |= _declared(node)
    return {
        name: line
        for name, line in found.items()
        if (name in _SPECIAL or not name.startswith(("_", "test_")))
        and name not in getattr(kind, "_internal", ())
    }


def python():
    for module, name, value in exported():
        if inspect.isfunction(value):
            yield f"{module}.{_signature(_definition(value))}"
        elif not inspect.isclass(value):
            yield f"{module}.{name} = {' | '.join(each.__name__ for each in get_args(value))}"
        elif value.__module__.startswith("quantum.model.") and module != "quantum.model":
            yield f"{module}.{name} = quantum.model.{name}"
        else:
            node = _definition(value)
            bases = ", ".join(map(ast.unparse, [*node.bases, *node.keywords]))
            yield f"{module}.{name}({bases}){_decorators(node)}"
            yield from (f"    {line}" for line in members(value).values())


def commands():
    for name, command in _shipped("quantum.commands"):
        yield from _command(f"quantum {name}", command)


def settings():
    groups = ("quantum.plugins", "quantum.listeners", "quantum.vif_drivers", "quantum.switches")
    parts = {name: kind.Settings for group in groups for name, kind in _shipped(group)}
    for section, kind in sorted((_SECTIONS | parts).items()):
        yield f"[{section}]"
        for field in sorted(msgspec.structs.fields(kind), key=lambda field: field.name):
            choices = get_args(field.type) if get_origin(field.type) is Literal else ()
            yield f"    {field.name}{_default(field)}{_among(choices)}"


LISTINGS = {"python.txt": python, "commands.txt": commands, "settings.txt": settings}


@cache
def _tree(path):
    return ast.parse(Path(path).read_text())


def _definition(value):
    body = _tree(inspect.getfile(value)).body
    return next(node for node in body if getattr(node, "name", "") == value.__name__)


def _declared(node):
    match node:
        case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
            return {name: ast.unparse(node)}
        case ast.FunctionDef(name):
            attributes = {
                each.attr: each.attr
                for each in (ast.walk(node) if name == "__init__" else ())
                if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
            }
            return {name: _signature(node), **attributes}
    return {}


def _signature(node):
    return (
        f"{node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}{_decorators(node)}"
    )


def _decorators(node):
    return "".join(f"  @{ast.unparse(each)}" for each in node.decorator_list)


def _shipped(group):
    entries = distribution("quantum-net").entry_points.select(group=group)
    return [(name, entries[name].load()) for name in sorted(entries.names)]


@cache
def _others_parts():
    """Some options offer whatever is installed, and only what ships here is promised."""
    groups = ("quantum.vif_drivers", "quantum.switches")
    installed = {name for group in groups for name in entry_points(group=group).names}
    return installed - distribution("quantum-net").entry_points.names


def _command(path, command):
    yield path
    for each in command.params:
        is_option = isinstance(each, click.Option)
        has_value = is_option and not each.is_flag
        words = [
            "/".join([*each.opts, *each.secondary_opts]) if is_option else each.name.upper(),
            " VALUE" * has_value,
            "..." * (each.multiple or each.nargs == -1),
            " (required)" * each.required,
            f" = {each.default}" * (has_value and isinstance(each.default, int | float | str)),
            _among({*getattr(each.type, "choices", ())} - _others_parts()),
        ]
        yield f"    {''.join(words)}".rstrip(" =")
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _command(f"{path} {name}", inner)


def _default(field):
    """One that a factory makes may depend on the machine."""
    if field.required:
        return " (required)"
    if field.default in (msgspec.NODEFAULT, None, "", ()):
        return ""
    is_list = type(field.default) is tuple
    return f" = {', '.join(map(str, field.default if is_list else [field.default]))}"


def _among(choices):
    return f"  ({', '.join(sorted(map(str, choices)))})" if choices else ""


if __name__ == "__main__":
    for file, lines in LISTINGS.items():
        (FOLDER / file).write_text("".join(f"{line}\n" for line in lines()))

"""`quantum why`."""

import shutil
import sys
import textwrap
from itertools import groupby
from pathlib import Path

import click
import msgspec

from quantum.cli.options import NoAnswer, connect, server_options
from quantum.errors import QuantumError
from quantum.hints import one_line
from quantum.model.diagnosis import DEFAULT_SECONDS, Diagnosis
from quantum.model.questions import MOST_SECONDS

_PORT = click.IntRange(1, 65535)
_WORDS = {
    "passed": ("passed", "green"),
    "failed": ("FAILED", "red"),
    "not_checked": ("not checked", "yellow"),
}
_WIDEST = 100


@click.command()
@click.argument("target", metavar="PORT|ADDRESS|INSTANCE")
@click.option("--from", "source", metavar="SOURCE", help="Another such, or `outside`.")
@click.option("--tcp", type=_PORT, metavar="N", help="The TCP port to reach.")
@click.option("--udp", type=_PORT, metavar="N", help="The UDP port to reach.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
@click.option(
    "--timeout",
    type=click.FloatRange(1, MOST_SECONDS),
    default=DEFAULT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for hosts.",
)
@server_options
def why(
    target: str,
    source: str | None,
    tcp: int | None,
    udp: int | None,
    as_json: bool,
    timeout: float,
    config: Path | None,
    state_dir: Path | None,
) -> None:
    """Say why a guest cannot be reached, and how to mend that.

    It walks the path there and back, with live probes. It exits 0 if it finds no fault, 1 if it
    finds one, and 2 if it cannot ask.

    \b
      quantum why web --tcp 22               from outside
      quantum why db --from web --tcp 5432
      quantum why outside --from web         by ping
    """
    if tcp and udp:
        raise click.UsageError("Give --tcp or --udp, not both.")
    asked: dict[str, object] = {"target": target, "timeout": timeout}
    if source is not None:
        asked["source"] = source
    if tcp or udp:
        asked |= {"protocol": "tcp" if tcp else "udp", "port": tcp or udp}
    try:
        reply = connect(config, state_dir).request(
            "POST", "/diagnoses", {"diagnosis": asked}, reply=dict[str, Diagnosis]
        )
    except QuantumError as error:
        raise NoAnswer(str(error)) from error
    except UnicodeError:
        raise NoAnswer("A name is not valid UTF-8. Give the port's id.") from None
    found = reply["diagnosis"]
    if as_json:
        keys = {key: getattr(found, key) for key in ("reachable", "cause", "fix", "steps")}
        click.echo(msgspec.json.format(msgspec.json.encode(keys)))
    else:
        _show(found)
    click.get_current_context().exit(0 if found.reachable else 1)


def _show(found: Diagnosis) -> None:
    click.secho(one_line(found.question), bold=True)
    for (_, title), steps in groupby(found.steps, lambda step: (step.stage, step.title)):
        click.secho(f"\n{one_line(title)}", bold=True)
        for step in steps:
            word, colour = _WORDS[step.result]
            _line(f"  {word:<13}", step.text, colour)
    click.echo()
    first = next((step for step in found.steps if step.result == "failed"), None)
    if first is None:
        left = [step.text for step in found.steps if step.result == "not_checked"]
        verdict = "No fault was found in what was checked." if left else "No fault was found."
        click.secho(verdict, fg="green", bold=True)
        for text in left:
            _line("But:   ", text, "yellow")
        return
    _line("Cause: ", first.text, "red")
    if first.advice or first.fix:
        _line("Mend:  ", first.advice or "Run this.", "cyan")
    if first.fix:
        fix = one_line(first.fix).replace(" && openstack ", " &&\n    openstack ")
        click.secho(f"\n    {fix}", bold=True)


def _line(label: str, text: str, colour: str) -> None:
    """A terminal gets it wrapped under itself, and a pipe gets one line to search."""
    lines = [one_line(text)]
    if sys.stdout.isatty():
        width = max(min(shutil.get_terminal_size().columns, _WIDEST) - len(label), 30)
        lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
    click.echo(click.style(label, fg=colour) + f"\n{' ' * len(label)}".join(lines))

"""Runs the benchmarks, one at a time, and prints their tables.

A benchmark is a module with `OPTIONS`, a list of click options, and `run`, which takes their values
and returns a `Report`. The docs' page has a place for its figures, marked with its name.
"""

import subprocess
from typing import Any

import click

from benchmarks import api, failover, filters, first_packet, full_host, plug, report, scale, why
from benchmarks.measuring import CHECKOUT, BenchError, describe_machine

# The labs go first: they may ask for a password, and the API's part is long.
BENCHMARKS = {
    "taps": first_packet,
    "plug": plug,
    "host": full_host,
    "failover": failover,
    "filters": filters,
    "why": why,
    "scale": scale,
    "api": api,
}
PAGE = report.Page(CHECKOUT / "docs" / "performance.md")


@click.command(
    params=[option for module in BENCHMARKS.values() for option in module.OPTIONS],
    context_settings={"show_default": True},
)
@click.option("--only", type=click.Choice(list(BENCHMARKS)), multiple=True, help="Run just these.")
@click.option("--write-docs", is_flag=True, help="Put the figures in docs/performance.md too.")
def main(only: tuple[str, ...], write_docs: bool, **values: Any) -> None:
    """Measure Quantum beside its peers, and hold it to its targets."""
    names = [name for name in BENCHMARKS if name in only or not only]
    reports = {}
    try:
        if write_docs:
            PAGE.check(names)
        machine = describe_machine()
        for name in names:
            module = BENCHMARKS[name]
            reports[name] = module.run(**{each.name: values[each.name] for each in module.OPTIONS})
            click.echo(f"\n{report.tables(reports[name])}\n")
            if write_docs:
                PAGE.write(name, reports[name], machine)
    except (BenchError, subprocess.CalledProcessError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{machine}\n\n{report.verdicts(reports)}")


if __name__ == "__main__":
    main()

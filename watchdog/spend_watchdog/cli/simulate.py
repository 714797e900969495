import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from spend_watchdog.cli.common import config_option, json_option, load_config, print_json
from spend_watchdog.config.values import parse_money, parse_price, parse_rate
from spend_watchdog.core.text import listed, safe
from spend_watchdog.core.units import dollars
from spend_watchdog.diagnostics import status
from spend_watchdog.simulate import report, scenario
from spend_watchdog.simulate.cases import watched
from spend_watchdog.simulate.play import worst


def _read_with(parse: Callable[[str], int]) -> Callable[[click.Context, click.Parameter, str | None], int | None]:
    def read(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
        if text is None:
            return None
        try:
            if re.match(r"0\d", text):  # What a shell leaves of $1050.
                raise ValueError("starts with a zero")
            return parse(text.strip())
        except ValueError as error:
            hint = "" if "$" in text else ". In a shell, an amount with a $ needs single quotes"
            raise click.BadParameter(f'"{safe(text, 60)}" {error}{hint}') from None

    return read


def _parse_loss(text: str) -> int:
    return parse_money(text) if parse_price(text) else 0


@click.command("simulate")
@click.argument("names", metavar="[SCENARIO]...", nargs=-1)
@config_option
@click.option("--rate", metavar="RATE", callback=_read_with(parse_rate), help="Play 30 days at this rate: '$500/h'.")
@click.option(
    "--max-loss",
    metavar="USD",
    callback=_read_with(_parse_loss),
    help="If a scenario loses more, print its timeline and exit with status 3.",
)
@json_option
def command(names: tuple[str, ...], path: Path | None, rate: int | None, max_loss: int | None, as_json: bool) -> None:
    """What this config would lose to a runaway agent.

    It plays each SCENARIO through the real rules in virtual time. It contacts nothing and needs no secrets.
    A SCENARIO is fast-loop, fleet, slow-burn or a YAML file of your own. Default: those three.

    \b
    Example:
      spend-watchdog simulate -c config.yaml
      spend-watchdog simulate --rate '$500/h'
      spend-watchdog simulate fast-loop --max-loss 100
    """

    def warn(text: str) -> None:
        click.secho(text if as_json else f"{text}\n", fg="yellow", err=as_json)

    config = load_config(path, secrets=False)
    if idle := status.idle_rules(config):
        warn(f"Left out: {listed(idle)}, whose where matches none of the spend so far. See spend-watchdog check.")
        config = replace(config, rules={name: rule for name, rule in config.rules.items() if name not in idle})
    scenarios = scenario.find(names if names or rate else list(scenario.BUILT_IN))
    if rate:
        name = "--rate" if "rate" in scenarios else "rate"
        scenarios[name] = scenario.steady(rate, "ec2" if watched(config) == ["ec2"] else None)
    cases, results = {}, {}
    for name, each in scenarios.items():
        cases[name], results[name] = worst(config, each)
    if config.dry_run:
        warn("This config is in dry-run and stops nothing. These figures need mode: enforce.")
    if as_json:
        print_json(report.public(config, results))
    else:
        for name, result in results.items():
            _show(safe(name), cases[name].scenario.description, list(report.outcome(cases[name], result)))
        _show("The most that trips nothing", "", list(report.untripped(config)))
        _show("Assumed throughout", "", list(report.ASSUMED))
    if max_loss is not None:
        over = {name: result for name, result in results.items() if report.cents(result.loss) > max_loss}
        for name, result in over.items():
            verdict = f"loses {dollars(result.loss)}, which is over --max-loss {dollars(max_loss)}"
            _show(safe(name), verdict, list(report.timeline(cases[name], result)), err=as_json)
        if over:
            sys.exit(3)
        click.echo(f"No scenario loses more than {dollars(max_loss)}.", err=as_json)


def _show(title: str, rest: str, lines: list[str], err: bool = False) -> None:
    title = click.style(title, bold=True)
    click.echo(f"{title}: {safe(rest)}" if rest else title, err=err)
    click.echo("".join(f"  {safe(line)}\n" for line in lines), err=err)

import re
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from spend_watchdog.cli.common import config_option, json_option, load_config, print_json
from spend_watchdog.cli.progress import ProgressLine
from spend_watchdog.config.values import parse_interval, parse_money, parse_price, parse_rate
from spend_watchdog.core.text import listed, safe
from spend_watchdog.core.units import dollars, duration
from spend_watchdog.diagnostics import status
from spend_watchdog.simulate import report, scenario
from spend_watchdog.simulate.cases import usual_scenarios, watched
from spend_watchdog.simulate.history import History, limit_in_words
from spend_watchdog.simulate.play import worst

_PROMISED = ("fast-loop", "fleet", "slow-burn")  # Scripts look these up in the JSON, whatever the config watches.


def _read_with(parse: Callable[[str], float]) -> Callable[[click.Context, click.Parameter, str | None], float | None]:
    def read(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
        if text is None:
            return None
        try:
            if re.match(r"0\d", text):  # A shell expands an unquoted $1050 to 050.
                raise ValueError("starts with a zero")
            return parse(text.strip())
        except ValueError as error:
            lost_its_sign = "$" not in text and parse is not parse_interval
            hint = ". In a shell, an amount with a $ needs single quotes" if lost_its_sign else ""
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
@click.option(
    "--history",
    "span",
    metavar="DURATION",
    callback=_read_with(parse_interval),
    help="Replay your own past against the rules, and suggest limits: 30d.",
)
@json_option
def command(
    names: tuple[str, ...], path: Path | None, rate: int | None, max_loss: int | None, span: float | None, as_json: bool
) -> None:
    """What this config would lose to a runaway agent.

    It plays each SCENARIO through the real rules in virtual time. It contacts nothing and needs no secrets.
    A SCENARIO is coding-agent, fast-loop, fleet, slow-burn or a YAML file of your own. Default: those that this
    config can meet.

    With --history it reads the sources instead, except those that charge for it, and changes nothing.

    \b
    Example:
      spend-watchdog simulate -c config.yaml
      spend-watchdog simulate --rate '$500/h'
      spend-watchdog simulate fast-loop --max-loss 100
      spend-watchdog simulate --history 30d
    """
    if span:
        if names or rate or max_loss is not None:
            raise click.UsageError("--history replays the past, and takes no SCENARIO, --rate or --max-loss")
        sys.exit(_replay(path, span, as_json))

    def warn(text: str) -> None:
        click.secho(text if as_json else f"{text}\n", fg="yellow", err=as_json)

    config = load_config(path, secrets=False)
    if idle := status.idle_rules(config):
        warn(f"Left out: {listed(idle)}, whose where matches none of the spend so far. See spend-watchdog check.")
        config = replace(config, rules={name: rule for name, rule in config.rules.items() if name not in idle})
    if not (names or rate):
        names = tuple(usual_scenarios(config))
        if as_json or max_loss is not None:
            names = tuple(sorted({*names, *_PROMISED}))
    scenarios = scenario.find(names)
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
        _show("Assumed throughout", "", list(report.assumed(cases.values())))
    if max_loss is not None:
        over = {name: result for name, result in results.items() if report.cents(result.loss) > max_loss}
        for name, result in over.items():
            verdict = f"loses {dollars(result.loss)}, which is over --max-loss {dollars(max_loss)}"
            _show(safe(name), verdict, list(report.timeline(cases[name], result)), err=as_json)
        if over:
            sys.exit(3)
        click.echo(f"No scenario loses more than {dollars(max_loss)}.", err=as_json)


def _replay(path: Path | None, span: float, as_json: bool) -> int:
    """Gives the exit status. A missing secret makes only its own source unreadable."""
    config = load_config(path, secrets=False, alerts=False)
    history = History(config, span, time.time(), ProgressLine())
    for name, past in history.pasts.items():
        for text in filter(None, [past.error, *past.warnings]):
            click.secho(safe(f"source {name}: {text}"), fg="red" if text == past.error else "yellow", err=True)
    if as_json:
        print_json(history.public())
    else:
        click.echo(f"The last {duration(span)}, as if nothing had been stopped (times in {config.zone})\n")
        for name, rule in config.rules.items():
            _show(name, limit_in_words(rule, rule.limit), list(history.lines(rule)))
        click.echo("A suggested limit is twice the peak or more. If the peak was a runaway, choose a lower one.")
    return int(any(past.error for past in history.pasts.values()))


def _show(title: str, rest: str, lines: list[str], err: bool = False) -> None:
    title = click.style(title, bold=True)
    click.echo(f"{title}: {safe(rest)}" if rest else title, err=err)
    click.echo("".join(f"  {safe(line)}\n" for line in lines), err=err)

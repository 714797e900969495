"""What the commands share: who is asking, what they mean by a name or an amount, and a reply that has to wait."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from spend_watchdog.config.values import parse_count, parse_money, suggestion
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import Command, Reply
from spend_watchdog.core.names import shortened
from spend_watchdog.core.rules import EVERYTHING, Rule
from spend_watchdog.core.text import listed, safe
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.enforcer import Enforcer


class Caller(NamedTuple):
    name: str
    program: str | None  # See `Command.program`.

    @classmethod
    def of(cls, name: str, command: Command) -> "Caller":
        return cls(safe(name, 60), command.program)

    @property
    def by(self) -> str:
        return f" by {self.name}" if self.name else ""


class Later(NamedTuple):
    """A reply that waits for work off the loop. Both are given the engine of the moment, which a reload replaces."""

    is_done: Callable[[Enforcer], bool]
    reply: Callable[[Context], Reply]


def require_known(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise Refusal(f'no rule is named "{safe(name)}". {suggestion(name, list(known))}')


def parse_amount(rule: Rule, text: str) -> int:
    try:
        return parse_money(text) if rule.measure == "spend" else parse_count(text)
    except ValueError as error:
        raise Refusal(f'the amount "{safe(text)}" {error}') from None


def one_value(context: Context, text: str, among: Collection[str]) -> str | None:
    """The label value that was meant by `--value`, if any of these."""
    meant = context.names().meant(text, among)
    if len(meant) > 1:
        ids = meant if len(set(map(shortened, meant))) < len(meant) else list(map(shortened, meant))
        raise Refusal(f'several values are named "{safe(text)}". Give an id: {listed(ids, 20)}.')
    return meant[0] if meant else None


def group_of(context: Context, rule: Rule, text: str | None) -> tuple[str, list[str]]:
    """The group that `--value` names, and a caution if it is new. It may be right, and only have spent nothing yet."""
    if text is None:
        return EVERYTHING, []
    if not rule.each:
        raise Refusal(f"--value is for a rule with each, and {rule.name} has none")
    if not (text := safe(text, 200)).strip():
        raise Refusal("--value is empty")
    names = context.names()
    known = {*context.totals.meters[rule.name].values, *context.incidents.groups(rule.name)} - {EVERYTHING}
    for source in rule.sources:
        known |= context.totals.label_values[source].today.get(rule.each, set())
    if group := one_value(context, text, known) or one_value(context, text, set(names)):
        return group, []
    hint = suggestion(text, sorted(map(names.shown, known))) if known else ""
    return text, [f'No spend has been seen for {rule.each} "{text}", so check its spelling. {hint}'.strip()]

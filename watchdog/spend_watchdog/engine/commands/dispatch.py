"""Hands each request to its command, and replies once its effects are known."""

from collections.abc import Callable

from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import (
    AckRequest,
    AllowRequest,
    ButtonRequest,
    Command,
    Reply,
    ResumeRequest,
    StopRequest,
)
from spend_watchdog.engine.announcer import Announcer
from spend_watchdog.engine.commands import ack, allow, button, resume, stop
from spend_watchdog.engine.commands.common import Caller, Later
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.enforcer import Enforcer
from spend_watchdog.engine.judge import Judge

_LONGEST_WAIT = 60  # Seconds for which a reply waits for stops or undos.


class Commands:
    def __init__(self, context: Context, judge: Judge, enforcer: Enforcer, announcer: Announcer) -> None:
        self._context = context
        self._judge = judge
        self._enforcer = enforcer
        self._announcer = announcer
        self._pending: list[tuple[Callable[[Reply], None], Reply | Later, float]] = []  # Each with when it came.

    def take_over(self, previous: "Commands") -> None:
        self._pending = previous._pending

    def carry_out(self, command: Command) -> None:
        try:
            result = self._run(command)
        except Refusal as refusal:
            result = Reply(str(refusal).split("\n"), 2)
        self._pending.append((command.reply, result, self._context.runtime.monotonic()))

    def reply(self) -> None:
        """Call after the state is saved."""
        pending, self._pending = self._pending, []
        for reply, result, at in pending:
            if isinstance(result, Reply):
                reply(result)
            elif result.is_done(self._enforcer) or self._context.runtime.monotonic() > at + _LONGEST_WAIT:
                reply(result.reply(self._context))
            else:
                self._pending.append((reply, result, at))

    def _run(self, command: Command) -> Reply | Later:
        context, request = self._context, command.request
        match request:
            case AckRequest(by):
                return ack.run(context, list(context.incidents), Caller.of(by, command))
            case ResumeRequest():
                self._announcer.flush()  # Or the owner would hear that it was resumed, and never that it tripped.
                return resume.run(context, self._enforcer, request, Caller.of(request.by, command))
            case StopRequest():
                return stop.run(context, self._judge, self._enforcer, request, Caller.of(request.by, command))
            case AllowRequest():
                return allow.run(context, self._judge, request, Caller.of(request.by, command))
            case ButtonRequest(token, by):
                return button.run(context, self._judge, self._enforcer, token, Caller.of(by, command))

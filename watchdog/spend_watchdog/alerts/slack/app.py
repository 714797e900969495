"""The channel with `app_token`. It carries operators' presses and commands to the engine, and the replies back."""

import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ValidationError

from spend_watchdog.alerts.slack import slash
from spend_watchdog.alerts.slack.blocks import blocks
from spend_watchdog.alerts.slack.text import fitted, render
from spend_watchdog.clients import slack
from spend_watchdog.config.values import Secret
from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.errors import Failure, Refusal
from spend_watchdog.core.inbox import ButtonRequest, Command, Inbox, Listener, Reply
from spend_watchdog.core.ports import Channel, Finding
from spend_watchdog.core.runtime import attempt
from spend_watchdog.core.text import safe
from spend_watchdog.host import children
from spend_watchdog.host.threads import spawn

if TYPE_CHECKING:
    from spend_watchdog.clients.slack_socket import Socket

log = logging.getLogger(__name__)

_DEADLINE = 15
_MOST_WAITING = 3  # With this many answers under way a stranger gets none, so a crowd cannot delay an operator's.


class _User(BaseModel):
    id: str
    username: str = ""


class _Action(BaseModel):
    value: str


class _Container(BaseModel):
    channel_id: str
    message_ts: str


class _Press(BaseModel):
    type: Literal["block_actions"]
    user: _User
    actions: tuple[_Action]
    container: _Container
    response_url: str = ""


class _Typed(BaseModel):
    user_id: str
    user_name: str = ""
    command: str
    text: str = ""
    response_url: str = ""


class SlackApp(Channel, Listener):
    def __init__(
        self, base_url: str, token: Secret, channel: str, app_token: Secret, operators: Collection[str]
    ) -> None:
        self._base_url = base_url
        self._token = token
        self._channel = channel
        self._app_token = app_token
        self._operators = operators
        self._socket: Socket | None = None
        self._answers: list[Future[None]] = []  # Those under way.

    def send(self, alert: Alert, recipient: str) -> None:
        layout = blocks(alert) if alert.buttons else None
        children.call(
            _DEADLINE, slack.post_as_bot, self._base_url, self._token.reveal(), self._channel, render(alert), layout
        )

    def probe(self) -> list[Finding]:
        self._socket_url()
        nobody = [] if self._operators else [Finding("warning", "operators is empty, so nobody may press them")]
        return [Finding("proven", "Slack accepts app_token"), *nobody]

    def open(self, name: str, inbox: Inbox) -> None:
        from spend_watchdog.clients.slack_socket import Socket

        self._name, self._inbox = name, inbox
        self._socket = Socket(name, self._socket_url, self._receive)

    def close(self) -> None:
        self._operators = ()  # The socket takes a moment to close, and the next config may list others.
        if self._socket:
            self._socket.close()

    def health(self) -> Finding | None:
        return self._socket.health if self._socket else None

    def _socket_url(self) -> str:
        return children.call(_DEADLINE, slack.socket_url, self._base_url, self._app_token.reveal())

    def _receive(self, kind: str, payload: object) -> None:
        try:
            if kind == "interactive":
                self._pressed(_Press.model_validate(payload))
            elif kind == "slash_commands":
                self._typed(_Typed.model_validate(payload))
        except ValidationError:
            log.warning("alert %s: a request from Slack was not understood, and was ignored", self._name)

    def _pressed(self, press: _Press) -> None:
        if author := self._operator(press.user, press.response_url):
            self._inbox.send(Command(ButtonRequest(press.actions[0].value, author), partial(self._show, press)))

    def _typed(self, typed: _Typed) -> None:
        if not (author := self._operator(_User(id=typed.user_id, username=typed.user_name), typed.response_url)):
            return
        program, tell = safe(typed.command, 40), partial(self._tell, typed.response_url)
        try:
            request = slash.parse(program, typed.text, author)
        except Refusal as refusal:
            tell(str(refusal).splitlines())
            return
        if request == "status":
            tell(self._inbox.status(program))
        else:
            self._inbox.send(Command(request, lambda reply: tell(reply.lines), program))

    def _operator(self, user: _User, response_url: str) -> str | None:
        """Their name for the journal. Anyone who is not listed is told so instead."""
        author = (
            f"{safe(user.username, 25)} (Slack {safe(user.id, 20)})"
            if user.username
            else f"Slack user {safe(user.id, 20)}"
        )
        if user.id in self._operators:
            return author
        log.warning("alert %s: refused %s, who is not among its operators", self._name, author)
        if sum(not answer.done() for answer in self._answers) < _MOST_WAITING:
            self._tell(response_url, [f"Nothing was done: your id, {safe(user.id, 20)}, is not among the operators."])
        return None

    def _show(self, press: _Press, reply: Reply) -> None:
        """What a press did goes in the message itself, for all to see."""
        if reply.alert is None:
            self._tell(press.response_url, reply.lines)
            return
        where = press.container.channel_id, press.container.message_ts
        content = fitted([reply.alert.lines()[0], *reply.lines]), blocks(reply.alert, reply.lines)

        def update() -> None:
            try:
                children.call(_DEADLINE, slack.update, self._base_url, self._token.reveal(), *where, *content)
            except Failure:
                self._tell(press.response_url, reply.lines)
                raise

        self._answer(update)

    def _tell(self, response_url: str, lines: list[str]) -> None:
        if response_url:
            self._answer(partial(children.call, _DEADLINE, slack.answer_privately, response_url, fitted(lines)))

    def _answer(self, work: Callable[[], None]) -> None:
        """Off the engine's loop and the socket's. In order, or an earlier edit could bring used buttons back."""
        earlier = [answer for answer in self._answers if not answer.done()]

        def in_turn() -> None:
            wait(earlier)
            if isinstance(failure := attempt(work), Failure):
                log.warning("alert %s: an answer did not reach Slack: %s", self._name, failure)

        self._answers = [*earlier, spawn(in_turn)]

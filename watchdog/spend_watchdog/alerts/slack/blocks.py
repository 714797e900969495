"""An alert with its buttons, in Block Kit. All of it is `plain_text`, where no markup has any effect."""

from collections.abc import Sequence
from typing import Any

from spend_watchdog.alerts.slack.text import fitted, render
from spend_watchdog.clients.slack import Blocks
from spend_watchdog.core.alerts import Alert, Button

_LONGEST_SECTION = 3000  # One that is longer makes Slack refuse the whole message.
_QUESTIONS = {
    "resume": "This lifts the stops of this alert, and spending can start again.",
    "stop": "This stops the rule's targets until someone resumes them.",
}


def blocks(alert: Alert, outcome: Sequence[str] = ()) -> Blocks:
    texts = render(alert, _LONGEST_SECTION), fitted(outcome, _LONGEST_SECTION)
    found: Blocks = [{"type": "section", "text": _plain(text)} for text in texts if text]
    if alert.buttons:
        found.append({"type": "actions", "elements": [_button(*pair) for pair in enumerate(alert.buttons)]})
    return found


def _button(number: int, button: Button) -> dict[str, Any]:
    found: dict[str, Any] = {"type": "button", "text": _plain(button.label), "value": button.token}
    found["action_id"] = f"{button.action}-{number}"  # Slack wants it unique within the block.
    if question := _QUESTIONS.get(button.action):  # A thumb slips easily at night.
        words = {"title": f"{button.label}?", "text": question, "confirm": button.action.title(), "deny": "Cancel"}
        found["confirm"] = {key: _plain(text) for key, text in words.items()}
    if button.action == "stop":
        found["style"] = "danger"
    return found


def _plain(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": text, "emoji": False}

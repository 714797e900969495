"""Twilio, through its SDK. Call these with `children.call`."""

import os
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import conceal, safe

_TIMEOUT = 10
_CODES = {
    20003: "account_sid or auth_token is wrong",
    21211: "the to number is not valid",
    21408: "the destination country is not enabled for this account",
    21608: "the to number is not verified for this account",
    21610: "the recipient has opted out; they can text START",
    30003: "the handset is unreachable",
    30007: "the carrier filtered it",
    30032: "the toll-free sender is not verified",
    30034: "the sender is not registered for A2P 10DLC",
    572006: "a trial account cannot send its own text",
}


class TwilioAccount(TypedDict):
    sid: str
    token: str
    base_url: str | None


def send_message(account: TwilioAccount, sender: str, to: str, body: str) -> str:
    with client(account) as twilio:
        return str(twilio.messages.create(to=to, from_=sender, body=body).sid)


def message_status(account: TwilioAccount, sid: str) -> tuple[str, str]:
    """The status, and what Twilio says went wrong."""
    with client(account) as twilio:
        message = twilio.messages(sid).fetch()
        return str(message.status), explain(message.error_code) if message.error_code else ""


def place_call(account: TwilioAccount, sender: str, to: str, speech: str) -> str:
    from twilio.twiml.voice_response import VoiceResponse

    script = VoiceResponse()
    script.say(speech, loop=2)  # Escaped, so no name in it can add a verb such as <Dial>.
    with client(account) as twilio:
        return str(twilio.calls.create(to=to, from_=sender, twiml=str(script)).sid)


def call_status(account: TwilioAccount, sid: str) -> str:
    with client(account) as twilio:
        return str(twilio.calls(sid).fetch().status)


def explain(code: int, otherwise: str = "") -> str:
    meaning = _CODES.get(int(code), otherwise)
    return f"error {code}" + (f" ({meaning})" if meaning else "")


@contextmanager
def client(account: TwilioAccount) -> Iterator[Any]:
    from twilio.base.exceptions import TwilioRestException
    from twilio.http.http_client import TwilioHttpClient
    from twilio.rest import Client

    if account["base_url"]:
        for variable in ("TWILIO_EDGE", "TWILIO_REGION"):  # They would rewrite any host.
            os.environ.pop(variable, None)
    conceal(b64encode(f"{account['sid']}:{account['token']}".encode()).decode())  # As a proxy's error may quote it.
    twilio = Client(account["sid"], account["token"], http_client=TwilioHttpClient(timeout=_TIMEOUT))
    if account["base_url"]:
        twilio.api.base_url = account["base_url"].rstrip("/")
    try:
        yield twilio
    except TwilioRestException as error:
        # On a trial account some refusals have a reason and the code 0.
        said = explain(error.code, safe(error.msg, 200)) if error.code else safe(error.msg, 200)
        refused = 400 <= error.status < 500 and error.status not in (408, 429)
        raise Failure(f"Twilio answered HTTP {error.status}: {said}", permanent=refused) from None
    except ValueError:
        raise Failure("Twilio answered with something that is not JSON") from None
    except OSError as error:
        raise Failure(f"connection to Twilio failed: {type(error).__name__}") from None

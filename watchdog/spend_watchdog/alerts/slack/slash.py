"""Reads what was typed after the slash command. Its words and flags are those of the command line."""

import getopt
import shlex
from typing import Literal
from xml.sax.saxutils import unescape

from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import AckRequest, AllowRequest, Request, ResumeRequest, StopRequest

_LONGEST = 1000
_FLAGS = {"stop": ["value="], "resume": ["all", "value=", "allow="], "allow": ["value="]}
_USAGE = (
    "status",
    "ack",
    "stop RULE... [--value V]",
    "resume RULE... [--value V] [--allow AMOUNT]",
    "resume --all",
    "allow RULE AMOUNT [--value V]",
)
# A phone's keyboard turns two hyphens into a dash, and curls quotes.
_AS_TYPED = str.maketrans(
    {"\u2014": "--", "\u2013": "--", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\xa0": " "}
)


def parse(program: str, text: str, by: str) -> Request | Literal["status"]:
    usage = Refusal("\n".join(["Nothing was done. The commands are:", *(f"{program} {line}" for line in _USAGE)]))
    if len(text) > _LONGEST:
        raise usage
    try:
        verb, *rest = shlex.split(unescape(text).translate(_AS_TYPED))
        pairs, names = getopt.gnu_getopt(rest, "", _FLAGS.get(verb.lower(), []))
    except (ValueError, getopt.GetoptError):
        raise usage from None
    flags = dict(pairs)
    if len(flags) < len(pairs):
        raise usage
    match verb.lower(), names:
        case "status", []:
            return "status"
        case "ack", []:
            return AckRequest(by)
        case "stop", [_, *_]:
            return StopRequest(tuple(names), flags.get("--value"), by)
        case "resume", _ if bool(names) != ("--all" in flags):
            return ResumeRequest(tuple(names), flags.get("--value"), flags.get("--allow"), by)
        case "allow", [rule, amount]:
            return AllowRequest(rule, amount, flags.get("--value"), by)
    raise usage

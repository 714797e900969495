"""A wrapper may log an API key itself in place of its id. Labels are stored and shown, so a secret is masked."""

import re

from spend_watchdog.core.ports import Poll, Reading
from spend_watchdog.sources.base.log_rotation import digest

_MEMO = "mask "
_HEADER = re.compile(r"(?:(?:authorization|[\w-]*api-key): *)?(?:(?:bearer|basic) +)?", re.IGNORECASE)
# Those with a long random part only, so that a name such as `xai-research-team` stays readable.
_SECRET = re.compile(
    r"(sk-|AIza|ABSK|eyJ|ya29\.)\S{20,}"
    r"|(gsk_|xai-|sk_|csk-|hf_|r8_|fw_|pplx-|nvapi-|tgp_|gh[pousr]_|github_pat_|bedrock-api-key-)\S*[^\W_]{20}\S*"
)


def key_label(key: str, poll: Poll, reading: Reading) -> str:
    """An id as it is, and a secret as providers show it: `sk-...Z9x1`. No two secrets get the same label."""
    bare = _HEADER.sub("", key, count=1)
    if secret := _SECRET.fullmatch(bare):
        mask = f"{secret[1] or secret[2]}...{bare[-4:]}"
    elif bare != key and len(bare) >= 12 and " " not in bare:
        mask = f"...{bare[-4:]}"
    else:
        return key
    fingerprint = digest(bare.encode(errors="replace"))[:8]
    owner = poll.memo.get(_MEMO + mask) or reading.memo.setdefault(_MEMO + mask, fingerprint)
    return mask if owner == fingerprint else f"{mask}-{fingerprint}"

"""The `key` label of a usage log. Labels are stored and shown, so a secret logged in place of an id is masked."""

import re
from collections.abc import Iterable
from contextlib import suppress

from spend_watchdog.core.ports import Poll, Reading
from spend_watchdog.core.rules import spelling
from spend_watchdog.sources.base.log_reader import digest, records_in
from spend_watchdog.sources.base.log_rotation import places_in

_UNMASKED = "unmasked keys"  # In the memo: hashes of the secrets whose spend is stored under their own text.
_HEADER = re.compile(r"(?:(?:authorization|[\w-]*api-key): *)?(?:(?:bearer|basic) +)?", re.IGNORECASE)
# Those with a long random part only, so that a name such as `xai-research-team` stays readable.
_SECRET = re.compile(
    r"(sk-|AIza|ABSK|eyJ|ya29\.)\S{20,}"
    r"|(gsk_|xai-|sk_|csk-|hf_|r8_|fw_|pplx-|nvapi-|tgp_|gh[pousr]_|github_pat_|bedrock-api-key-)\S*[^\W_]{20}\S*"
)


class KeyLabels:
    """One poll's worth. A label that a rule names, or that stored spend has, never changes: both go by its text."""

    def __init__(self, named: frozenset[str], poll: Poll, reading: Reading) -> None:
        """`named` are the keys in the rules' `where`, in the spelling in which they are compared."""
        self._named, self._poll, self._reading = named, poll, reading
        if (unmasked := poll.memo.get(_UNMASKED)) is None:
            # The first release masked only `sk-` keys. Its memo lacks this entry, and a new one has read no file.
            keys = {key for place in places_in(poll.memo) for key in _keys_in(place.path, place.offset)}
            unmasked = reading.memo[_UNMASKED] = sorted(_hash(key) for key in keys if _was_unmasked(key))
        self._unmasked = set(unmasked)

    def label(self, key: str) -> str:
        """Such as `sk-...Z9x1`. A second secret that ends alike gets its hash as well."""
        if not (mask := _mask(key)):
            return key
        if _was_unmasked(key) and (spelling(key) in self._named or _hash(key) in self._unmasked):
            return key
        fingerprint = _hash(_HEADER.sub("", key, count=1))
        owner = self._poll.memo.get(f"mask {mask}") or self._reading.memo.setdefault(f"mask {mask}", fingerprint)
        longer = f"{mask}-{fingerprint}"
        # A rule that names the mask may mean either of the keys, and must not miss the one that came second.
        is_meant = spelling(mask) in self._named and spelling(longer) not in self._named
        return mask if owner == fingerprint or is_meant else longer


def _mask(key: str) -> str | None:
    bare = _HEADER.sub("", key, count=1)
    if secret := _SECRET.fullmatch(bare):
        return f"{secret[1] or secret[2]}...{bare[-4:]}"
    return f"...{bare[-4:]}" if bare != key and len(bare) >= 12 and " " not in bare else None


def _was_unmasked(key: str) -> bool:
    return not key.startswith("sk-") and _mask(key) is not None


def _keys_in(path: str, end: int) -> Iterable[str]:
    with suppress(OSError):
        for record in records_in(path, [b'"key"'], end):
            yield str(record.get("key")).strip()[:1000]


def _hash(key: str) -> str:
    return digest(key.encode(errors="replace"))[:8]

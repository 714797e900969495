"""Turns what senders report into charges, so that each call counts once whatever signals and retries carry it.

A retry brings the same charge id. For the rest, only a sender's best way of reporting counts. Say that Claude Code
sends metrics, spans and events, and they arrive in that order: the metrics are counted, then taken back for the spans,
which are taken back for the events. From then on its metrics and spans are passed over.
"""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from spend_watchdog.clients.prices import Cost, Pricer
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.ports import Notice, Poll, Reading
from spend_watchdog.core.units import DOLLAR, HOUR, MINUTE, duration
from spend_watchdog.core.usage import Usage
from spend_watchdog.otlp.conventions import CallReport, Origin, Rank, Sample, digest, usage

_SKEW = 3 * MINUTE  # The most by which one of a sender's signals trails another. Metrics come each minute.
_MOST_PROVISIONAL = 200  # Charges of one sender that may yet be taken back.
_KEPT = HOUR  # How long a silent sender or series is remembered.
_LATE = 5 * MINUTE  # Calls dated further back than this may never show in a short window.
_COPY_LEADS = 30  # Seconds by which a copy of some usage may come before the report that counts.
_SINCE = "listening since"
_SENDER, _SERIES, _COPY = "sender ", "series ", "copy "


class Counting:
    def __init__(self, pricer: Pricer) -> None:
        self.pricer = pricer
        self._tidied = 0.0

    def poll(self, poll: Poll) -> Reading:
        """Announces each service that has sent a copy of its usage, and nothing since that counts."""
        reading = _new_reading(poll)
        for key, copy in poll.memo.items():
            if key.startswith(_COPY) and abs(poll.now - copy["heard"]) >= _COPY_LEADS:
                reading.memo[key] = None
                if _SENDER + key.removeprefix(_COPY) not in poll.memo:
                    what = "reports usage only in a form that is not counted. Have it export its logs as well as traces"
                    reading.notices.append(_notice(copy["service"], "copy", what))
        return reading

    def count(self, calls: list[CallReport], samples: list[Sample], withdrawn: list[str], poll: Poll) -> Reading:
        reading = _new_reading(poll)
        reading.keep_largest, reading.withdrawn = True, list(withdrawn)
        batch = _Batch(reading, poll, self.pricer)
        for call in sorted(calls, key=_rank):
            batch.add_call(call)
        batch.add_metrics(sorted(samples, key=_rank))
        if abs(poll.now - self._tidied) > MINUTE:
            self._tidied = poll.now
            old = (key for key, known in poll.memo.items() if key != _SINCE and known["heard"] < poll.now - _KEPT)
            reading.memo = dict.fromkeys(old) | reading.memo
        return reading


class _Batch:
    """Fills in the reading for one request."""

    def __init__(self, reading: Reading, poll: Poll, pricer: Pricer) -> None:
        self._reading, self._now, self._pricer = reading, poll.now, pricer
        self._memo: Mapping[str, Any] = ChainMap(reading.memo, poll.memo)  # type: ignore[arg-type]

    def add_call(self, call: CallReport) -> None:
        service = call.origin.senders[0]
        known = self._memo.get(_SENDER + service)
        if call.counts:
            self._reading.withdrawn += [call.id_by_span] if call.id_by_span else []
            self._add(call.origin, call.id, call.time, call.time, {"calls": 1, **call.counts})
        elif call.origin.rank == Rank.COPY:
            if not known and _COPY + service not in self._memo:
                self._reading.memo[_COPY + service] = {"service": _service(call.origin), "heard": self._now}
        elif not known or known["rank"] >= call.origin.rank:
            self._warn(call.origin, "unread", "reports model calls with no usage that we know, so they go uncounted")

    def _add(self, origin: Origin, id: str, start: float, end: float, counts: Mapping[str, float]) -> None:
        end = min(end, self._now) if end > 0 else self._now
        start = min(start, end) if start > 0 else end
        if not self._is_best(origin, id, start, end):
            return
        if end < self._now - _LATE:
            self._warn(origin, "late", f"reports calls that are over {duration(_LATE)} old. Is its clock right?")
        used = usage(origin, counts, one_call=origin.rank <= Rank.GENAI_CALL)
        cost = self._cost(used, end, round(counts.get("dollars", 0) * DOLLAR))
        amounts = cost.usd, used.tokens, int(counts.get("calls", 0))
        self._reading.charges.append(Charge(id, start, end, *amounts, origin.labels, bool(cost.guesses), cost.usage))
        self._reading.notices += cost.guesses

    def add_metrics(self, samples: list[Sample]) -> None:
        """Input, cache and output come as separate series, and are priced together."""
        groups: defaultdict[tuple[Origin, int], list[Sample]] = defaultdict(list)
        for sample in samples:
            new = self._rise(sample) if sample.cumulative else sample
            if new and any(new.counts.values()):
                groups[new.origin, round(new.time)].append(new)
        for (origin, _), group in groups.items():
            counts: Counter[str] = Counter()
            for sample in group:
                counts.update(sample.counts)
            id = digest(sorted((sample.series, sample.time) for sample in group))
            end = max(sample.time for sample in group)
            self._add(origin, id, max(min(sample.start or end for sample in group), end - _KEPT), end, counts)

    def _rise(self, sample: Sample) -> Sample | None:
        """What a cumulative point adds to the last one. A restart makes a new series, since its start differs."""
        known = self._memo.get(key := _SERIES + sample.series)
        if known and sample.time <= known["time"]:
            return None
        before = known["totals"] if known else {}
        totals = {name: max(count, before.get(name, 0)) for name, count in sample.counts.items()}
        self._reading.memo[key] = {"time": sample.time, "totals": totals, "heard": self._now}
        if known:
            return sample._replace(start=known["time"], counts={n: totals[n] - before.get(n, 0) for n in totals})
        # An older process's first point holds spend from who knows when, which may have been counted before.
        return sample if sample.start >= max(self._memo[_SINCE], self._now - _KEPT) else None

    def _is_best(self, origin: Origin, id: str, start: float, end: float) -> bool:
        """Note a report under each of its senders, and say if the narrowest has no better way of reporting."""
        is_best, now = False, self._now
        for sender in origin.senders:
            known = self._memo.get(key := _SENDER + sender)
            is_best = not known or origin.rank <= known["rank"] or start > known["latest"] + _SKEW
            if not is_best:
                continue
            ids = known["provisional"] if known and now < known["since"] + _SKEW else None
            if not known or origin.rank != known["rank"]:
                if known and ids and origin.rank < known["rank"]:
                    self._reading.withdrawn += ids
                known, ids = {"rank": origin.rank, "since": now, "latest": end}, []
            if ids is not None and sender == origin.senders[-1] and origin.rank != Rank.AGENT_EVENT:
                ids = [*ids, id] if len(ids) < _MOST_PROVISIONAL else None
            self._reading.memo[key] = known | {"latest": max(end, known["latest"]), "provisional": ids, "heard": now}
        return is_best

    def _cost(self, used: Usage, at: float, logged: int) -> Cost:
        """Most reports leave out how long a cache entry is kept. The sender's own figure tells, if it is plausible."""
        cost, written = self._pricer.cost([used], at, logged=logged), used.counts["cache_write_tokens"]
        if logged > cost.usd and written and not cost.guesses:
            all_for_an_hour = used._replace(counts={**used.counts, "cache_write_1h_tokens": written})
            if logged <= self._pricer.cost([all_for_an_hour], at).usd + 1:
                return Cost(logged)
        return cost

    def _warn(self, origin: Origin, kind: str, what: str) -> None:
        self._reading.notices.append(_notice(_service(origin), kind, what))


def _new_reading(poll: Poll) -> Reading:
    return Reading(memo={_SINCE: poll.memo.get(_SINCE, poll.now)})


def _service(origin: Origin) -> str:
    return dict(origin.labels).get("service", "(unnamed)")


def _notice(service: str, kind: str, what: str) -> Notice:
    return Notice(f"{kind} {service}", f"service {service} {what}")


def _rank(item: CallReport | Sample) -> Rank:
    return item.origin.rank

"""A watchdog must not run up a bill of its own: each phone gets only so many texts and calls in 24 hours."""

from spend_watchdog.core.state import Delivery, State
from spend_watchdog.core.units import DAY

# Two allowances, so that no flood of warnings can leave a critical alert without one.
_CAPS = {"critical": 30, "lesser": 10}


def refusal(state: State, kind: str, delivery: Delivery, now: float) -> str | None:
    """Why this delivery may not be bought."""
    state.bought = {
        key: recent for key, times in state.bought.items() if (recent := [at for at in times if abs(now - at) < DAY])
    }
    rank = _rank(delivery)
    if len(state.bought.get(_key(kind, delivery), ())) < _CAPS[rank]:
        return None
    still = "; critical ones still go out" if rank == "lesser" else ""
    return f"the cap of {_CAPS[rank]} {rank} alerts in 24 hours is reached{still}"


def note(state: State, kind: str, delivery: Delivery, now: float) -> None:
    state.bought.setdefault(_key(kind, delivery), []).append(now)


def _rank(delivery: Delivery) -> str:
    return "critical" if delivery.alert.level == "critical" else "lesser"


def _key(kind: str, delivery: Delivery) -> str:
    return f"{kind} {delivery.recipient} {_rank(delivery)}"

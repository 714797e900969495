"""An agent's logs tell whether a subscription covers its calls. The shapes are those that the real agents write."""

from spend_watchdog.daemon.snapshot import snapshot
from tests.support.agent_logs import Rollout, append, reply, stamp, usage, watch


def standing(world):
    world.run(1)
    return snapshot(world.engine, running=True).rules["r"].standing


def test_claude_code_is_on_a_subscription_while_its_latest_request_was_made_with_a_login(world):
    def call(id, time, *betas):
        params = {"betas": ["claude-code-20250219", *betas], "max_tokens": 128_000}
        request = {"type": "api-request", "timestamp": stamp(time), "params": params}
        append(world.folder / f"home/projects/app/{id}.jsonl", request, reply(id, time))

    call("a", world.now - 20, "oauth-2025-04-20")
    watch(world, "claude-code")
    assert standing(world) == "$0.06 of $1,000.00 at API prices in 1h"
    call("earlier", world.now - 30)
    assert "at API prices" in standing(world)
    call("later", world.now)
    assert standing(world) == "$0.18 of $1,000.00 in 1h"


def test_codex_is_on_a_subscription_if_its_rate_limits_name_a_plan(world):
    rollout = Rollout(world.folder / "home", "s1", world.now - 20)
    rollout.step(world.now - 10)
    watch(world, "codex")
    assert standing(world) == "$0.25 of $1,000.00 in 1h"
    info = {"total_token_usage": usage(200_000), "last_token_usage": usage(100_000)}
    rollout.log(world.now, "event_msg", type="token_count", info=info, rate_limits={"plan_type": "pro"})
    assert standing(world) == "$0.50 of $1,000.00 at API prices in 1h"

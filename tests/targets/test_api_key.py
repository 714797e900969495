import json
import time

import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.core.ports import Sweep
from spend_watchdog.demo.loopback import Response
from spend_watchdog.targets import api_key
from tests.support import faults, providers
from tests.support.providers import PROVIDERS, watch

pytestmark = pytest.mark.filterwarnings(providers.SDK_DEPRECATIONS)

RULE = "r: {sources: feed, spend: 10, within: 10m, stop: keys}"
EACH = "r: {sources: api, spend: 10, within: 10m, each: key, stop: keys}"
FEED = "  feed: {type: usage-log, path: scripted}"


def only(*types):
    return pytest.mark.parametrize("api", types, indirect=True)


@pytest.fixture(params=PROVIDERS)
def api(request, world, serve, monkeypatch):
    """Keys a and b. Rules trip on the scripted `feed`, unless they say otherwise."""
    monkeypatch.setattr(api_key, "READ_BACK_AFTER", (0, 0))
    api = PROVIDERS[request.param](lambda: world.now)
    api.url = serve(api.server)
    api.a, api.b = api.add("a", usage=1), api.add("b", "second", usage=1)

    def start(target="keys: all", rules=RULE, secret=None, more=""):
        source = api.source(api.url, secret)
        if "sources: api" not in rules:
            source = source.replace("{", "{every: 1d, ", 1)
        watch(world, source, rules, target, f"{FEED}\n{more}")

    def trip(*args, **options):
        start(*args, **options)
        world.spend(20, source="feed")
        world.run(2)

    def findings(*args, **options):
        start(*args, **options)
        target = world.engine.enforcer.targets["keys"]
        found = target.find(Sweep())
        return [*found.problems, *(text for kind, text in target.probe() if kind == "fault")]

    api.start, api.trip, api.findings = start, trip, findings
    return api


def standing(world):
    return world.incidents()[0]["targets"]["keys"]


def told(world):
    return "\n".join(world.team.texts())


def test_only_the_keys_named_are_disabled_and_resume_restores_them(api, world):
    api.trip(f"keys: {api.b.id}")
    assert (api.stopped(), standing(world)) == (["b"], "stopped")
    label = "b" if len(api.b.id) == 64 else f"{api.b.id} (b)"  # A hash is left out.
    assert f"disabled 1 key ({label})" in told(world)
    assert "Restored" in world.resume("r")
    assert api.stopped() == []


def test_all_catches_new_keys_and_lifted_stops_and_spares_exceptions(api, world):
    api.trip(f"keys: all, except: {api.b.id}")
    api.a.off, api.a.cents = False, None
    api.add("new", "third", created=world.now)
    world.run(30)
    assert api.stopped() == ["a", "new"]
    world.restart()
    world.resume("r")
    assert api.stopped() == []


def test_a_key_that_its_owner_had_disabled_stays_so(api, world):
    api.a.off, api.a.cents = True, 1
    api.trip()
    world.resume("r")
    assert api.stopped() == ["a"]
    assert {name for name, _ in api.writes} == {"b"}


def test_a_crash_between_the_call_and_its_record_is_undone_exactly(api, world):
    class Crash(BaseException):
        pass

    def disable_and_crash(key):
        real(key)
        raise Crash

    api.a.cents = 5000
    api.start(f"keys: {api.a.id}")
    account = world.engine.enforcer.targets["keys"]._account
    real, account.disable = account.disable, disable_and_crash
    world.spend(20, source="feed")
    with pytest.raises(Crash):
        world.run(2)
    assert api.stopped() == ["a"]
    world.restart()
    world.resume("r")
    assert (api.stopped(), api.a.cents) == ([], 5000)


def test_a_change_that_does_not_read_back_is_a_failed_stop_until_it_does(api, world):
    api.deaf = True
    api.trip()
    assert standing(world) == "failed"
    assert "accepted the change, but the key is as it was" in told(world)
    api.deaf = False
    world.run(5)
    assert (api.stopped(), standing(world)) == (["a", "b"], "stopped")
    api.deaf = True
    assert "NOT restored" in world.resume("r")
    api.deaf = False
    world.run(35)
    assert api.stopped() == []


def test_one_key_that_refuses_holds_up_no_other(api, world):
    def about_a(request):
        return request.method != "GET" and api.a.id in request.path + request.body.decode()

    api.server.fault = lambda request: faults.error(500) if about_a(request) else None
    api.trip()
    assert (api.stopped(), standing(world)) == (["b"], "failed")


def test_delete_is_final_and_stays_stopped_across_a_restart(api, world):
    api.a.off = True
    api.trip(f"keys: {api.a.id}, action: delete")
    world.restart()
    assert (api.a.deleted, api.b.deleted, standing(world)) == (True, False, "stopped")
    assert "cannot be brought back" in world.resume("r")


def test_a_key_deleted_during_the_incident_needs_no_restoring(api, world):
    api.trip(f"keys: [{api.a.id}, {api.b.id}]")
    api.a.deleted = True
    world.restart()
    assert standing(world) == "stopped"
    assert "NOT" not in world.resume("r")
    assert api.stopped() == ["a"]


def test_the_watchdogs_own_credential_is_never_disabled(api, world):
    own = api.add("own", secret=api.secret)
    api.trip()
    assert (api.stopped(), standing(world)) == (["a", "b"], "stopped")
    assert "the watchdog itself uses it" in api.findings(f"keys: {own.id}")[0]
    assert own.works


@only("openrouter", "litellm")
def test_nor_is_that_of_another_source(api):
    api.trip(more=f"  other: {api.source(api.url, api.a.secret)}")
    assert api.stopped() == ["b"]


def test_an_unknown_id_fails_check_and_the_stop_while_the_rest_are_stopped(api, world):
    assert api.findings() == []
    assert 'no key with the id or name "../typo"' in api.findings(f"keys: [{api.a.id}, ../typo]")[0]
    assert "spares nothing" in api.findings("keys: all, except: typo")[0]
    assert api.findings("keys: all, except: b") == []
    assert not api.writes
    api.trip(f"keys: [{api.a.id}, typo]")
    assert (api.stopped(), standing(world)) == (["a"], "failed")


@only("openai", "openrouter", "litellm")
def test_check_finds_a_credential_that_can_read_but_not_stop(api, host):
    api.read_only = True
    source = api.source(api.url, None if api.type == "openai" else api.a.secret)
    host.configure(
        f"sources: {{api: {source}}}\ntargets: {{keys: {{type: api-key, source: api, keys: all}}}}\nrules: {{{EACH}}}"
    )
    done = host.cli("check", "--json")
    assert (done.returncode, json.loads(done.stdout)["sources"]["api"]["state"]) == (1, "ok")
    assert "can read but not stop" in done.stdout


def test_each_key_stops_the_offender_alone_and_only_if_it_is_selected(api, world):
    api.add("c")
    api.start(f"keys: all, except: {api.b.id}", EACH)
    api.spend(api.a, 11)
    api.spend(api.b, 11)
    world.run(60)
    assert (len(world.incidents()), api.stopped()) == (2, ["a"])
    assert f"key {'b' if len(api.b.id) == 64 else api.b.id} was spared" in told(world)


@only("openrouter")
def test_of_500_keys_only_the_offender_is_stopped(api, world):
    api.page_size = 100
    keys = [api.add(f"k{number}") for number in range(500)]
    api.start(rules=EACH)
    for key in keys:
        key.usage += 11 if key.name == "k321" else 9
    world.run(17)  # One poll, and the passes that it takes to judge so many.
    assert api.writes == [("k321", {"off": True})]


@only("anthropic")
def test_spend_without_a_key_stops_no_key(api, world):
    api.use(world.now - 60, 10_000_000, api_key_id=None)
    api.start(rules=EACH)
    assert (len(world.incidents()), api.stopped()) == (1, [])
    assert "without a key" in told(world)


@only("anthropic")
def test_a_key_held_by_two_incidents_waits_for_both(api, world):
    api.trip(rules=f"{RULE}\n{RULE.replace('r:', 's:', 1)}")
    world.resume("r")
    assert api.stopped() == ["a", "b"]
    world.resume("s")
    assert api.stopped() == []


@only("openai")
def test_the_owners_own_limit_comes_back_even_if_it_was_changed_meanwhile(api, world):
    api.a.cents = 5000
    api.trip()
    api.a.cents = 9000
    world.run(30)
    assert (api.a.cents, api.b.cents) == (1, 1)
    world.resume("r")
    assert (api.a.cents, api.b.cents) == (5000, None)


@only("openai")
def test_a_limit_that_is_not_enforced_on_a_busy_key_is_not_yet_a_stop(api, world):
    api.enforces, api.a.used = False, time.time()
    api.trip()
    assert standing(world) == "failed"
    assert "key_a (a): its limit is one cent, but OpenAI does not enforce it yet" in told(world)
    api.enforces = True
    world.run(5)
    assert standing(world) == "stopped"
    world.resume("r")
    assert api.a.cents is None


@only("openai")
def test_a_project_that_cannot_be_listed_fails_the_stop_of_all_but_not_of_another_projects_key(api, world):
    api.server.fault = lambda request: faults.error(500) if "/second/" in request.path else None
    assert api.findings("keys: key_a") == []
    api.trip()
    assert (api.stopped(), standing(world)) == (["a"], "failed")


@only("anthropic", "litellm")
def test_a_hold_is_undone_after_its_target_is_removed_and_its_source_renamed(api, world):
    api.trip()
    rule = "r: {sources: feed, spend: 10, within: 10m}"
    world.configure(rule, f"sources:\n{FEED}")
    assert 'Put "api" back in the config' in world.resume("r")
    world.configure(rule, f"sources:\n{FEED}\n  other: {api.source(api.url)}", real=["other"])
    assert api.stopped() == []


@only("litellm")
@pytest.mark.parametrize(
    ("target", "rules", "said"),
    [
        ("keys: [all, x]", RULE, "either all or a list"),
        ("keys: x, except: x", RULE, "leaves no key"),
        ("keys: sk-live-0123456789", RULE, "holds a key's secret"),
        ("action: delete", RULE, "keys"),
        ("keys: all", EACH.replace("sources: api", "sources: [api, feed]"), 'must read "api" and nothing else'),
    ],
)
def test_mistakes_in_the_config(api, target, rules, said):
    with pytest.raises(ConfigError, match=said) as refused:
        api.start(target, rules)
    assert "0123456789" not in str(refused.value)


@pytest.mark.parametrize(("source", "said"), [("fed", 'Did you mean "feed"'), ("feed", "has no keys")])
def test_the_source_must_be_one_with_keys(world, source, said):
    with pytest.raises(ConfigError, match=said):
        world.configure(RULE, f"sources:\n{FEED}\ntargets: {{keys: {{type: api-key, source: {source}, keys: all}}}}")


@only("anthropic", "openrouter")
@pytest.mark.parametrize("named", [False, True])
def test_a_404_for_a_key_that_is_listed_is_not_taken_for_its_end(api, world, named):
    api.server.fault = lambda r: faults.error(404) if r.method == "GET" and api.a.id in r.path else None
    api.deaf = True
    api.trip(f"keys: {api.a.id}" if named else f"keys: all, except: {api.b.id}")
    assert standing(world) == "failed"
    api.deaf = False
    world.run(5)
    assert (api.stopped(), standing(world)) == (["a"], "stopped")
    world.resume("r")
    assert api.stopped() == []


@only("openai")
def test_an_offender_that_no_project_lists_is_a_failed_stop(api, world):
    api.start(rules=EACH)
    api.spend(api.keys.pop(api.a.id), 11)
    world.run(60)
    assert (api.stopped(), standing(world)) == ([], "failed")


@only("openai")
@pytest.mark.parametrize(("keys", "state"), [("key_a", "stopped"), ("all", "failed")])
def test_with_no_list_of_projects_those_that_spend_are_still_reached(api, world, keys, state):
    def answer(request):
        if request.query.get("bucket_width") == ["1d"]:
            day = {"start_time": 0, "end_time": 86400, "results": [{"project_id": "first"}]}
            return Response({"data": [day], "has_more": False})
        return faults.error(403) if request.path.endswith("/projects") else None

    api.server.fault = answer
    api.trip(f"keys: {keys}")
    assert (api.stopped(), standing(world)) == (["a"], state)

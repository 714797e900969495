"""A key's name standing for its id, at all four providers."""

import pytest

from spend_watchdog.core.ports import KEY_IDS, Poll, Sweep
from tests.support import faults, providers
from tests.targets.test_api_key import EACH, RULE, api, only, standing, told

__all__ = ["api"]

pytestmark = pytest.mark.filterwarnings(providers.SDK_DEPRECATIONS)

WHERE = "r: {sources: api, spend: 10, within: 10m, where: {key: %s}}"


def namesake(api, name, place="first"):
    key = api.add(f"{name}2", place, usage=1)
    key.name = name
    return key


def first_reading(world):
    return world.config.sources["api"].build(world.config).read(Poll(world.now, world.now - 600, {}))


def bound(world):
    return world.store.ledger.memo("api").get(KEY_IDS)


def test_a_key_is_stopped_by_its_name_and_restored(api, world):
    api.trip("keys: b")
    assert (api.stopped(), standing(world), bound(world)) == (["b"], "stopped", {"b": api.b.id})
    world.resume("r")
    assert api.stopped() == []


def test_a_key_is_spared_by_its_name_even_as_the_offender(api, world):
    api.start("keys: all, except: [b]", EACH)
    api.spend(api.a, 11)
    api.spend(api.b, 11)
    world.run(60)
    assert (len(world.incidents()), api.stopped()) == (2, ["a"])


def test_where_counts_the_key_of_that_name_and_no_later_one(api, world):
    api.start(rules=WHERE % "a")
    for key in (api.a, api.b, namesake(api, "a")):
        api.spend(key, 3)
    world.run(60)
    assert world.rule() == ("ok", 3)


def test_an_offender_is_resumed_by_its_name_although_the_config_uses_none(api, world):
    api.start(rules=EACH)
    api.spend(api.a, 11)
    world.run(60)
    assert api.stopped() == ["a"]
    world.resume("r", value="a")
    assert api.stopped() == []


@pytest.mark.parametrize("keys", ["all", "[a, b]"])
def test_a_name_is_spared_before_any_poll_has_bound_it(api, world, keys):
    api.start(f"keys: {keys}, except: b")
    target = world.engine.enforcer.targets["keys"]
    assert [resource.detail.name for resource in target.find(Sweep()).resources] == ["a"]
    assert target.find(Sweep(only=api.b.id)).resources == []


def test_a_later_key_cannot_borrow_a_bound_name_even_after_a_restart(api, world):
    api.start("keys: all, except: b")
    later = namesake(api, "b")
    api.trip("keys: all, except: b")
    assert (api.b.works, later.works) == (True, False)


def test_a_bound_key_that_is_renamed_keeps_its_place(api):
    api.start("keys: all, except: b")
    api.b.name = "renamed"
    api.trip("keys: all, except: b")
    assert api.stopped() == ["a"]


@pytest.mark.parametrize("target", ["keys: [a, b]", "keys: all, except: b"])
def test_a_name_that_fits_two_keys_is_a_fault_and_neither_is_stopped(api, world, target):
    twin = namesake(api, "b")
    api.trip(target)
    (fault,) = first_reading(world).faults
    assert all(word in fault for word in ('2 keys are named "b"', api.b.id, twin.id))
    assert api.stopped() == ["a"]
    assert standing(world) == ("stopped" if "except" in target else "failed")


def test_a_name_that_fits_no_key_is_a_fault_until_a_poll_shows_it(api, world):
    api.add("prod-chat")
    api.start("keys: prod-chad", EACH)
    assert first_reading(world).faults == ['there is no key with the id or name "prod-chad". Did you mean "prod-chat"?']
    key = api.add("prod-chad")
    world.run(60)
    assert (first_reading(world).faults, bound(world)) == ([], {"prod-chad": key.id})


def test_a_warning_says_once_that_a_bound_key_is_gone_and_its_namesake_is_not_stopped(api, world):
    api.start("keys: b", EACH)
    api.b.deleted = True
    later = namesake(api, "b")
    api.spend(later, 11)
    world.run(660, tick=60)
    assert told(world).count(f'the key "b" ({api.b.id}) is gone') == 1
    assert later.works


@only("litellm")
def test_a_name_that_leaves_the_config_is_free_for_another_key(api, world):
    api.start("keys: b")
    api.b.deleted = True
    later = namesake(api, "b")
    api.start(f"keys: {later.id}")
    assert bound(world) is None
    api.start("keys: b")
    assert bound(world) == {"b": later.id}


@only("anthropic")
def test_an_archived_key_does_not_make_a_name_ambiguous(api, world):
    namesake(api, "b").deleted = True
    api.start("keys: b")
    assert bound(world) == {"b": api.b.id}


@only("openai", "openrouter")
def test_a_listing_with_a_part_missing_binds_nothing_and_stops_no_bearer(api, world):
    api.server.fault = lambda request: faults.error(500) if "second" in f"{request.path}{request.query}" else None
    api.trip("keys: a")
    assert (bound(world), api.stopped(), standing(world)) == (None, [], "failed")
    assert 'cannot tell which key is named "a"' in first_reading(world).faults[0]


@only("anthropic")
def test_spend_counts_although_the_keys_cannot_be_listed(api, world):
    api.server.fault = lambda request: faults.error(403) if "api_keys" in request.path else None
    api.spend(api.a, 3)
    api.start("keys: a", EACH)
    assert world.rule() == ("ok", 3)


@only("openai", "anthropic")
def test_a_config_of_ids_lists_no_keys(api, world):
    asked = []
    api.server.fault = lambda request: asked.append(request.path)
    api.start(f"keys: all, except: {api.b.id}", WHERE % api.a.id)
    world.run(60)
    assert asked
    assert all("usage" in path for path in asked)


@only("litellm")
def test_a_name_in_where_is_bound_however_its_accents_were_typed(api, world):
    key = api.add("caf\u00e9")
    api.start(rules=WHERE % '"cafe\\u0301"')
    assert (bound(world), first_reading(world).names[key.id]) == ({"cafe\u0301": key.id}, "caf\u00e9")


@only("litellm")
def test_a_value_that_may_be_another_sources_is_no_fault(api, world):
    api.start(rules=(WHERE % "from-the-log").replace("api", "[api, feed]"))
    assert first_reading(world).faults == []


@only("litellm")
def test_a_secret_typed_in_where_is_not_shown(api, world):
    api.start(rules=f"{RULE}\n{(WHERE % api.a.secret).replace('r:', 's:', 1)}")
    (fault,) = first_reading(world).faults
    assert api.a.secret not in fault

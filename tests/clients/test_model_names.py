import pytest

from spend_watchdog.clients.model_names import Name


@pytest.mark.parametrize(
    ("alias", "name"),
    [("sonnet", "claude-sonnet"), ("haiku", "claude-haiku"), ("anthropic--claude-4.5-sonnet", "claude-sonnet-4-5")],
)
def test_an_alias_is_of_the_same_family_as_the_full_name(alias, name):
    assert Name.parse(alias) == Name.parse(name)

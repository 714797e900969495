"""The manual stays true: its examples load, its links lead somewhere, and nothing is missing from its own section."""

import re
from pathlib import Path

import pytest

from spend_watchdog.cli.main import COMMANDS, main
from spend_watchdog.config.load import FileSettings, load
from spend_watchdog.config.registry import KINDS, settings_class
from spend_watchdog.config.rules import RuleSettings
from spend_watchdog.config.settings import AlertSettings, ModelPrice, SourceSettings, TargetSettings

ROOT = Path(__file__).parents[1]
REFERENCE = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
SHARED_SETTINGS = {"sources": SourceSettings, "targets": TargetSettings, "alerts": AlertSettings}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def sections(page):
    """Each heading, with the text under it and under its subheadings."""
    text = page.read_text()
    # Code is matched too, and dropped, so that a comment in it is not taken for a heading.
    headings = [found for found in re.finditer(r"^```(?s:.*?)^```|^(#+) (.*)", text, re.M) if found[1]]
    for number, heading in enumerate(headings, 1):
        ends = (later.start() for later in headings[number:] if len(later[1]) <= len(heading[1]))
        yield heading[2], text[heading.end() : next(ends, None)]


def text_about(subject):
    """The reference's sections that are headed by it, as `call` is by "call", "sms and call" or "The `call` alert"."""
    name = rf"(the )?`?{re.escape(subject)}`?( source| target| alert)?"
    pattern = rf"(.*(,| and) )?{name}((,|:| and) .*)?"
    found = (text for page in REFERENCE for title, text in sections(page) if re.fullmatch(pattern, title, re.I))
    return "".join(found)


def settings_of(model):
    return {field.alias or name for name, field in model.model_fields.items()}


def settings_in(text):
    """The words that it sets as code, and the keys of its YAML examples."""
    examples = "".join(code_blocks(text, "yaml"))
    return {*re.findall(r"`(\w+)[`:]", text), *re.findall(r"(\w+):\s", examples)}


def flags_of(command):
    options = main.get_command(None, command).params
    return {flag for option in options for flag in option.opts if flag.startswith("-")}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


@pytest.mark.parametrize(("part", "kind"), [(part, kind) for part, kinds in KINDS.items() for kind in kinds])
def test_each_setting_is_in_the_section_of_its_own_type(part, kind):
    section = text_about(kind)
    assert section, f"no page in docs/ has a heading that names {kind}"
    own = settings_of(settings_class(part, kind)) - settings_of(SHARED_SETTINGS[part])
    assert own - settings_in(section) == set()


@pytest.mark.parametrize("part", SHARED_SETTINGS)
def test_each_shared_setting_is_listed_for_its_own_part(part):
    listed = re.findall(rf"^\| {part.removesuffix('s')} \| `(\w+)`", text_about("Settings that every part takes"), re.M)
    assert set(listed) == settings_of(SHARED_SETTINGS[part]) - {"type"}


@pytest.mark.parametrize(
    ("model", "page", "heading"),
    [
        (FileSettings, "config.md", "Top-level keys"),
        (RuleSettings, "rules.md", "Settings"),
        (ModelPrice, "prices.md", "Your own prices"),
    ],
)
def test_each_setting_that_has_no_type_is_in_its_own_section(model, page, heading):
    assert settings_of(model) - settings_in(dict(sections(ROOT / "docs" / page))[heading]) == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_in_the_row_or_the_section_of_its_own_command(command):
    row = re.search(rf"^\| \[?`{command}`.*", (ROOT / "docs/commands.md").read_text(), re.M)
    assert row, f"docs/commands.md has no row for {command}"
    assert flags_of(command) - {"-c", "--config"} - flags_in(row[0] + text_about(command)) == set()


@every_page
def test_shell_examples_use_only_commands_and_flags_that_exist(page):
    script = "".join(code_blocks(page.read_text(), "sh"))
    calls = re.findall(r"^(?:sudo )?(?:\S*/)?spend-watchdog ([a-z]+)(.*?)(?: -- | #|\||$)", script, re.M)
    for command, arguments in calls:
        assert command in COMMANDS
        assert flags_in(arguments) <= flags_of(command) | {"--help"}, command


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page.relative_to(ROOT)}-{number}")
        for page in PAGES
        for number, block in enumerate(code_blocks(page.read_text(), "yaml"), 1)
    ],
)
def test_every_yaml_example_goes_through_the_real_loader(block, tmp_path):
    if not re.search(r"^sources:", block, re.M):
        block += "sources:\n  log: {type: usage-log, path: usage.jsonl}\n"
    if not re.search(r"^rules:", block, re.M):
        first = re.search(r"^sources:.*\n(?: *#.*\n)* +([\w-]+):", block, re.M)[1]
        block += f"rules:\n  any: {{sources: {first}, spend: 1, per: month}}\n"
    (tmp_path / "config.yaml").write_text(block)
    assert load(tmp_path / "config.yaml", secrets=False).rules


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)}" not in readme] == []


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title, _ in sections(target)]

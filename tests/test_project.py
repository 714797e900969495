"""Rules about the project itself: which folder may import which, and docs that stay true."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from spend_watchdog.cli.main import COMMANDS, main
from spend_watchdog.config.load import FileSettings, load
from spend_watchdog.config.registry import KINDS, settings_class
from spend_watchdog.config.rules import RuleSettings

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "watchdog/spend_watchdog"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What each folder may import. The engine meets sources, targets and alerts only through core/ports.py.
BASE = {"core", "config", "host", "clients"}
ENGINE = BASE | {"store", "gateway", "engine"}
MAY_IMPORT = {
    "core": set(),
    "config": {"core"},
    "store": {"core"},
    "host": {"core"},
    "clients": {"core", "config", "host"},
    "alerts": BASE,
    "gateway": BASE,
    "sources": BASE | {"gateway"},
    "targets": BASE | {"store", "sources"},
    "engine": ENGINE - {"engine"},
    "daemon": ENGINE,
    "diagnostics": ENGINE | {"daemon"},
    "simulate": ENGINE,
    "demo": ENGINE | {"daemon", "diagnostics"},
    "install": BASE | {"store", "targets"},
    "exec": ENGINE | {"sources", "targets", "daemon"},
    "cli": ENGINE | {"daemon", "diagnostics", "simulate", "demo", "install", "exec"},
}

EXAMPLES = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.S | re.M), 1)
]


def imports(file):
    """Each module or name that it imports: at the top, in a function, or only for the type checker."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    TopologicalSorter(MAY_IMPORT).prepare()  # Raises if the table itself has a cycle.
    wrong = set()
    for file in PACKAGE.glob("*/**/*.py"):
        own = file.relative_to(PACKAGE).parts[0]
        for name in imports(file):
            if name.startswith("spend_watchdog.") and name.split(".")[1] not in {own, *MAY_IMPORT[own]}:
                wrong.add(f"{file.relative_to(PACKAGE)} imports {name}")
    assert not wrong


def test_no_module_is_in_an_import_cycle():
    files = {".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports(file)}
        for module, file in files.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) >= len(files)


def test_benchmarks_may_use_the_tests_but_not_the_other_way_round():
    assert not [name for file in ROOT.glob("tests/**/*.py") for name in imports(file) if name.startswith("benchmarks")]


def test_no_folder_has_more_than_twenty_modules():
    sizes = Counter(file.parent for file in PACKAGE.rglob("*.py") if file.name != "__init__.py")
    assert max(sizes.values()) <= 20


@pytest.mark.parametrize("block", EXAMPLES)
def test_every_yaml_example_goes_through_the_real_loader(block, tmp_path):
    if not re.search(r"^sources:", block, re.M):
        block += "sources:\n  log: {type: usage-log, path: usage.jsonl}\n"
    if not re.search(r"^rules:", block, re.M):
        first = re.search(r"^sources:.*\n(?: *#.*\n)* +([\w-]+):", block, re.M)[1]
        block += f"rules:\n  any: {{sources: {first}, spend: 1, per: month}}\n"
    (tmp_path / "config.yaml").write_text(block)
    assert load(tmp_path / "config.yaml", secrets=False).rules


def test_every_setting_command_and_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    models = [FileSettings, RuleSettings, *(settings_class(s, kind) for s, kinds in KINDS.items() for kind in kinds)]
    words = {field.alias or name for model in models for name, field in model.model_fields.items()}
    words |= {kind for kinds in KINDS.values() for kind in kinds} | set(COMMANDS)
    assert {word for word in words if not re.search(rf"(`|^ +){word}\b", manual, re.M)} == set()
    commands = (main.get_command(None, name) for name in COMMANDS)
    flags = {flag for command in commands for option in command.params for flag in option.opts if flag[0] == "-"}
    assert {flag for flag in flags if flag not in (ROOT / "docs/commands.md").read_text()} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]

"""Rules about the project itself: which folder may import which, and how large a folder may be."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "watchdog/spend_watchdog"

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
    "otlp": BASE | {"gateway"},
    "sources": BASE | {"gateway", "otlp"},
    "targets": BASE | {"store", "sources"},
    "engine": ENGINE - {"engine"},
    "daemon": ENGINE,
    "diagnostics": ENGINE | {"daemon"},
    "simulate": ENGINE,
    "demo": ENGINE | {"daemon", "diagnostics"},
    "install": BASE | {"store", "targets", "simulate"},
    "exec": ENGINE | {"sources", "targets", "daemon"},
    "cli": ENGINE | {"daemon", "diagnostics", "simulate", "demo", "install", "exec"},
}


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

"""The rules for imports between packages, and for the layout of the tests."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import truecounts

SOURCE_DIRECTORY = Path(truecounts.__file__).parent
TEST_DIRECTORY = Path(__file__).parent

# A package may import only the packages that precede it in `IMPORT_ORDER`.
PRIVATE_PACKAGES = [
    "_utils",
    "_stats",
    "_io",
    "_integration",
    "_count_model",
    "_simulation",
    "_estimation",
    "_coexpression",
    "_cluster",
    "_pblr",
    "_imputation",
    "_differential",
    "_evaluation",
]
PUBLIC_PACKAGES = ["sim", "metrics", "get", "pp", "tl", "pl"]
IMPORT_ORDER = PRIVATE_PACKAGES + PUBLIC_PACKAGES

SOURCE_PACKAGES = sorted(path.parent.name for path in SOURCE_DIRECTORY.glob("*/__init__.py"))
SCVERSE_LIBRARIES = ("anndata", "scanpy")


def parse_imports(path):
    """Yield the absolute dotted name of everything that the file imports, at any nesting level."""
    package = ".".join(path.parent.relative_to(SOURCE_DIRECTORY.parent).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def find_imports(package, prefixes):
    """Return `(file name, rest of the dotted name)` for each import in `package` that starts with one of `prefixes`."""
    return [
        (path.name, name.removeprefix(prefix))
        for path in sorted((SOURCE_DIRECTORY / package).rglob("*.py"))
        for name in parse_imports(path)
        for prefix in prefixes
        if f"{name}.".startswith(f"{prefix}.")
    ]


def find_private_imports(package, prefixes):
    return [(file_name, suffix) for file_name, suffix in find_imports(package, prefixes) if "._" in suffix]


def test_every_package_is_in_the_import_order():
    assert set(SOURCE_PACKAGES) <= set(IMPORT_ORDER)


@pytest.mark.parametrize("package", SOURCE_PACKAGES)
def test_package_imports_only_lower_packages(package):
    higher_packages = IMPORT_ORDER[IMPORT_ORDER.index(package) + 1 :]
    violations = {other: find_imports(package, [f"truecounts.{other}"]) for other in higher_packages}
    assert {other: imports for other, imports in violations.items() if imports} == {}


@pytest.mark.parametrize("package", PUBLIC_PACKAGES)
def test_public_package_imports_no_private_module_of_another(package):
    other_packages = [f"truecounts.{other}" for other in PUBLIC_PACKAGES if other != package]
    assert find_private_imports(package, other_packages) == []


@pytest.mark.parametrize("package", ["_utils", "_stats"])
def test_lowest_packages_import_neither_anndata_nor_scanpy(package):
    assert find_imports(package, SCVERSE_LIBRARIES) == []


@pytest.mark.parametrize("package", SOURCE_PACKAGES)
def test_package_imports_nothing_private_from_anndata_or_scanpy(package):
    assert find_private_imports(package, SCVERSE_LIBRARIES) == []


def test_test_directories_mirror_source_packages():
    directories = {path.relative_to(TEST_DIRECTORY).parts[0] for path in TEST_DIRECTORY.glob("*/**/*.py")}
    assert directories - {"workflows"} <= set(SOURCE_PACKAGES)


def test_top_level_import_loads_no_heavy_dependency():
    code = "import sys, truecounts; print({'numba', 'scanpy', 'matplotlib', 'sklearn', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

"""The package's modules import each other in no circle, inside functions and stubs included."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path, modules):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_no_circle():
    paths = {
        name_of(p): p for pattern in ("*.py", "*.pyi") for p in ROOT.glob(f"qdelta/**/{pattern}")
    }
    graph = {name: set(imports_of(path, paths)) & paths.keys() for name, path in paths.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("qdelta._native") < order.index("qdelta._call") < order.index("qdelta.nn")

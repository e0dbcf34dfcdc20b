"""A Ray or cloudpickle that has moved a private name must not stop the package from being imported."""

import ast
import re
from pathlib import Path

import raydata_stats as rs


def run_on_import(node):
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.Lambda):
            yield child
            yield from run_on_import(child)


def test_none_is_used_outside_a_function():
    package = Path(rs.__file__).parent
    names = [
        ast.unparse(node)
        for path in [*package.rglob("*.py"), *package.glob("actors/**/*.py")]
        for node in run_on_import(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute)
    ]
    theirs = [name for name in names if re.match(r"(from |import )?(ray|cloudpickle)\b", name)]
    assert theirs and [name for name in theirs if re.search(r"[. ]_|internal", name)] == []

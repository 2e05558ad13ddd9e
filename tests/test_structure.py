"""What keeps the package easy to find one's way in."""

import ast
import graphlib
import inspect
import re
from collections import Counter
from pathlib import Path

import grimp
import pytest

import tokenmill

SOURCE = Path(tokenmill.__file__).parent


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("tokenmill", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "tokenmill.pipeline.build" in graphlib.TopologicalSorter(imports).static_order()


def test_a_public_class_name_has_one_meaning():
    names = Counter(
        node.name
        for path in SOURCE.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert max(names.values()) == 1, names.most_common(3)


@pytest.mark.parametrize("name", ["build", "convert", "mix", "open", "Loader", "Mixture"])
def test_help_documents_every_argument_and_shows_a_call(name):
    function = getattr(tokenmill, name)
    sections = dict(re.findall(r"(?m)^(\w+):\n((?: .*\n?)+)", inspect.getdoc(function)))
    documented = re.findall(r"(?m)^    (\w+):", sections["Args"])
    assert sorted(documented) == sorted(inspect.signature(function).parameters)
    example = ast.parse(inspect.cleandoc("\n" + sections["Example"]))
    calls = [node for node in ast.walk(example) if isinstance(node, ast.Call)]
    (call,) = (node for node in calls if ast.unparse(node.func) == f"tokenmill.{name}")
    inspect.signature(function).bind(*call.args, **{keyword.arg: keyword for keyword in call.keywords})

"""What keeps the package easy to read, beside the layers that lint-imports checks."""

import ast
import graphlib
import sys

import numpy as np

import backtrail as bt
from tests.toys import ROOT

NAMED_TUPLES = ("_make", "_replace", "_fields", "_asdict")  # public, in spite of their names
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in ROOT.glob("backtrail/**/*.py")
}


def test_no_import_goes_round_in_a_circle_even_for_types():
    def imported(tree):
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            yield from (
                f"{node.module}.{x.name}" if f"{node.module}.{x.name}" in TREES else node.module for x in node.names
            )

    graph = {name: set(imported(tree)) & TREES.keys() - {"backtrail"} for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_package_uses_anothers_private_names():
    defined, used = {}, set()
    for module, tree in TREES.items():
        package = module.split(".")[:2][-1]
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.setdefault(node.name, set()).add(package)
            elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
                defined.setdefault(getattr(node, "attr", None) or node.id, set()).add(package)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
                used.add((package, node.attr))
            elif isinstance(node, ast.ImportFrom):
                used |= {(package, alias.name) for alias in node.names}
    private = {(package, name) for package, name in used if name[0] == "_" != name[1:2] and name in defined}
    private = {(package, name) for package, name in private if name not in NAMED_TUPLES}
    assert {(package, name) for package, name in private if package not in defined[name]} == set()


def test_an_observation_never_comes_back_to_a_file_that_it_has_gone_on_from():
    def watch(frame, event, argument):
        files = []
        while event == "call" and frame is not None:
            name = frame.f_code.co_filename.replace("\\", "/")
            if "/backtrail/" in name and "/tracing/" not in name and name not in files[-1:]:  # which only calls back
                files.append(name)
            frame = frame.f_back
        stacks.append(files)

    stacks, agent = [], bt.agents.EVA(*bt.spaces_of("CartPole-v1"), recurrent=True)
    agent.batch_act(np.zeros((2, 4)))
    agent.batch_observe(np.ones((2, 4)), [0, 0], [False, False], [False, False])
    sys.setprofile(watch)
    try:
        agent.batch_act(np.ones((2, 4)))
    finally:
        sys.setprofile(None)
    assert max(map(len, stacks)) > 3 and [files for files in stacks if len(set(files)) < len(files)] == []

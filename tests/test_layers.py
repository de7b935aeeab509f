"""The shape of the source: layers, no circles, and names that are their own."""

import ast
import graphlib
import re
from collections import Counter

import tiny

LAYERS = [
    "utils",
    *(f"utils.{name}" for name in ["job", "model", "data", "rollout", "engine", "memory", "runtime"]),
    "",
    "compat",
]
# Without following the links, which show the same files again.
FILES = {
    ".".join(file.relative_to(tiny.ROOT).with_suffix("").parts).removeprefix("training").strip("."): file
    for folder in ("training", "utils")
    for file in (tiny.ROOT / folder).rglob("*.py")
    if file.resolve() == file
}


def layer(module):
    return LAYERS.index(max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len, default=""))


def imports(module):
    """The modules of dschat that it imports, anywhere in its text."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.partition(".")[0] == "dschat"):
            start = module.split(".")[: -node.level] if node.level else []
            parts = start + (node.module or "").split(".")[not node.level :]
            for alias in node.names:
                candidates = (".".join(filter(None, option)) for option in ([*parts, alias.name], parts))
                found = next((name for name in candidates if name in FILES), None)
                assert found, f"{module} imports {node.module}, which an editor cannot find"
                yield found


def test_no_import_points_upward_or_closes_a_circle():
    graph = {module: set(imports(module)) for module in FILES}
    upward = [(module, other) for module, others in graph.items() for other in others if layer(other) > layer(module)]
    assert upward == [("__init__", "compat.aliasing")]  # which is how old spellings come to import
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_the_engine_touches_deepspeed():
    users = [
        module for module, file in FILES.items() if re.search(r"(?m)^\s*(from|import) deepspeed", file.read_text())
    ]
    assert users and all(module.startswith("utils.engine.") for module in users)


def test_the_links_let_an_editor_find_every_module():
    for module in FILES:
        assert (tiny.ROOT / "dschat" / f"{module.replace('.', '/')}.py").resolve() == FILES[module]


def test_files_and_classes_have_names_of_their_own():
    current = {module: file for module, file in FILES.items() if layer(module) < LAYERS.index("compat")}
    files = Counter(file.stem for file in current.values())
    # Each recipe has a main.py and may have its flags.py, and `dschat plan` is named after what it prints.
    assert {name for name, count in files.items() if count > 1} <= {"__init__", "main", "flags", "plan"}
    types = Counter(
        name
        for file in current.values()
        for name in re.findall(r"(?m)^(?:class )?([A-Z]+[a-z]\w*)(?:[:(]| = (?!TypeVar))", file.read_text())
    )
    assert not [name for name, count in types.items() if count > 1]


def test_utils_knows_no_recipe_by_name():
    named = {
        (module, node.value)
        for module, file in FILES.items()
        for node in ast.walk(ast.parse(file.read_text()))
        if module.startswith("utils") and isinstance(node, ast.Constant)
        if re.fullmatch(r"sft|dpo|rlhf|answers_only|step\d\w*", str(node.value))
    }
    # Neither decides anything, and neither may change: a key that checkpoints hold, and a released default.
    assert named == {("utils.data.blocks", "sft"), ("utils.config", "step2_tensorboard")}

"""The shape of the source: layers, no circles, and recipes that import only public names."""

import ast
import graphlib
import re

import tiny

from dschat import api

BELOW_FLAGS = ["job", "model", "rollout", "engine", "plan"]
LAYERS = [
    "utils",
    *(f"utils.{name}" for name in [*BELOW_FLAGS, "flags", "data", "serving", "runtime", "rl"]),
    "",
    "compat",
]
# DeepSpeed-Chat's import paths, which only pass on the names of `compat`.
ORIGINAL_PATHS = ["utils.utils", "utils.ds_utils", "utils.perf", "utils.module.lora", "utils.data.data_utils"]
ORIGINAL_PATHS += ["utils.model.model_utils", "rlhf.ppo_trainer", "rlhf.rlhf_engine"]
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
    assert {module for module, _ in upward} == set(ORIGINAL_PATHS)
    assert not any(others & set(ORIGINAL_PATHS) for others in graph.values())
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_the_engine_touches_deepspeed():
    users = [
        module for module, file in FILES.items() if re.search(r"(?m)^\s*(from|import) deepspeed", file.read_text())
    ]
    assert users and all(module.startswith("utils.engine.") for module in users)


def test_the_links_let_an_editor_find_every_module():
    for module in FILES:
        assert (tiny.ROOT / "dschat" / f"{module.replace('.', '/')}.py").resolve() == FILES[module]


def test_a_recipe_imports_only_public_names():
    recipes = [module for module in FILES if module.startswith("step")]
    for module in recipes:
        outside = {other for other in imports(module) if other.partition(".")[0] != module.partition(".")[0]}
        assert outside <= {"api", "entry"}, module
        for node in ast.walk(ast.parse(FILES[module].read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "dschat.api":
                assert {alias.name for alias in node.names} <= set(api.__all__), module


def test_the_manual_lists_the_public_names():
    table = (tiny.ROOT / "docs/editing.md").read_text().partition("## Names that you can rely on")[2]
    assert set(api.__all__) <= set(re.findall(r"`(\w+)`", table))


def test_backward_is_called_in_one_place():
    calls = {module: re.findall(r"\b(\w+)\.backward\(", file.read_text()) for module, file in FILES.items()}
    assert {module: owners for module, owners in calls.items() if owners} == {
        "utils.engine.trainer": ["model"],
        "utils.engine.trained": ["engine"],  # which that call reaches
        "compat.padded_maths": ["autograd"],  # on a subclass's loss, and never on a model
    }


def test_utils_knows_no_recipe_by_name():
    named = {
        (module, node.value)
        for module, file in FILES.items()
        for node in ast.walk(ast.parse(file.read_text()))
        if module.startswith("utils") and isinstance(node, ast.Constant)
        if re.fullmatch(r"sft|dpo|rlhf|answers_only|step\d\w*", str(node.value))
    }
    assert {module for module, _ in named} <= {
        "utils.data.blocks",
        "utils.data.purposes",
        "utils.migrations",
        "utils.rl.reporting.logs",
    }  # stored names

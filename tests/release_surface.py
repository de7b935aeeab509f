"""Lists what a release offers: names with their arguments, and commands with their flags.

Run in a release's checkout, it prints that release's fixture: PYTHONPATH=. python tests/release_surface.py
"""

import argparse
import ast
import importlib
import inspect
import json
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch


def arguments(thing):
    """Each as [name, kind, default]. The default is "required", "optional", or a plain value in a list."""

    def default(value):
        is_plain = value is None or type(value) in (bool, int, float, str)
        return "required" if value is inspect.Parameter.empty else [value] if is_plain else "optional"

    if not (callable(thing) and (inspect.isroutine(thing) or inspect.isclass(thing))):
        return None
    with suppress(ValueError):  # exceptions have no signature
        return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(thing).parameters.values()]


def find(module, name):
    thing = importlib.import_module(module)
    for part in name.split("."):
        thing = getattr(thing, part)
    return thing


def defined_names(body, prefix=""):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign) or (isinstance(node, ast.AnnAssign) and not prefix):
            targets = getattr(node, "targets", None) or [node.target]
            names = [leaf.id for target in targets for leaf in ast.walk(target) if isinstance(leaf, ast.Name)]
        else:
            continue
        for name in names:
            if not name.startswith("_") or (prefix and name.endswith("__")):
                yield prefix + name
                if isinstance(node, ast.ClassDef):
                    yield from defined_names(node.body, f"{name}.")


def flags(module):
    """Of the parser that the module's `main` builds: by spelling, where it goes, how many values, and its choices."""
    parsers = []

    def stop(parser, *_):
        if not parser.add_help:  # it only looks ahead, for --config
            return argparse.Namespace(config=[]), []
        parsers.append(parser)
        raise StopIteration

    with patch.object(argparse.ArgumentParser, "parse_known_args", stop), suppress(StopIteration):
        find(module, "main")([])
    return {
        spelling: [action.dest, action.nargs, action.required, list(action.choices or [])]
        for action in parsers[0]._actions
        for spelling in action.option_strings
    }


def surface():
    names, commands = {}, {}
    for file in sorted([*Path("training").rglob("*.py"), *Path("utils").rglob("*.py")]):
        module = ".".join(["dschat", *file.with_suffix("").parts]).replace(".training", "").removesuffix(".__init__")
        if file.stem != "__main__":
            own = [*defined_names(ast.parse(file.read_text()).body), *find(module, "__dict__").get("__all__", [])]
            names[module] = {name: arguments(find(module, name)) for name in own}
            if names[module].get("main"):
                commands[module] = flags(module)
    return {"names": names, "flags": commands}


if __name__ == "__main__":
    parts = (
        f'"{kind}": {{\n' + ",\n".join(f'"{module}": {json.dumps(own)}' for module, own in modules.items()) + "\n}"
        for kind, modules in surface().items()
    )
    print("{" + ",\n".join(parts) + "}")

"""The manual's table of families, from what the start-up check finds in a tiny model of each."""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import models
import tiny

from dschat.utils.model.experts import routed_modules
from dschat.utils.model.families import FAMILIES, is_wrapper
from dschat.utils.model.packed import LanguageModel
from dschat.utils.model.states import LayerStates, trace_layers


def family_row(name: str, model: LanguageModel) -> str:
    paths = model.paths
    family = FAMILIES.get(model.backbone.config.model_type)
    states = LayerStates() if paths.packing == "plain" else trace_layers(model, 1, model.device)
    calls = states.attention.values()
    traits = {
        "image-text": is_wrapper(model.model.config),
        "experts": routed_modules(model),
        "recurrent states": states.deltas,
        "sliding windows": any(heads.window for heads in calls),
        "sinks": any(heads.sinks is not None for heads in calls),
        "shared keys": len(set(states.owners.values())) < len(calls),
        "a rope switch": model.rope_switch,
        "capped logits": paths.logit_cap,
        "scaled logits": paths.logit_scale != 1,
    }
    cells = [
        f"`{name.partition('+')[0]}`",
        family.name if family else "",
        ", ".join(trait for trait, has in traits.items() if has),
        "trees" if paths.prefix_trees else "padded" if paths.packing == "plain" else "packs",
        "sliced" if paths.sliced_head else "whole",
        "`generate`" if paths.decoding == "plain" else "paged",
    ]
    return f"| {' | '.join(cells)} |"


def family_table() -> list[str]:
    rows = []
    for name in tiny.REGISTERED | tiny.SHAPES:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            save = tiny.shaped_model if name in tiny.SHAPES else tiny.language_model
            rows.append(family_row(name, models.load(save(folder, name))))
    return [
        "| `model_type` | Registered as | Tested with | Batches | Head | Decoding |",
        "|---" * 6 + "|",
        *sorted(rows),
    ]

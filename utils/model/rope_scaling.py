"""--rope_scaling, which stretches a model's rotary angles so that it reads more positions."""

import json
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig

from dschat.utils.errors import UserError
from dschat.utils.model.families import text_config

# Under the other kinds, a token's angles depend on the longest row beside it, or need a table for each model.
KINDS = ("yarn", "linear", "llama3")
LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL_POSITIONS = "original_max_position_embeddings"
UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
NUMBER_KEYS = ("factor", ORIGINAL_POSITIONS, "attention_factor", "beta_fast", "beta_slow", "rope_theta", *LLAMA3_BANDS)


def parse_scaling(text: str) -> dict[str, Any]:
    scaling = None
    with suppress(ValueError, RecursionError):
        scaling = json.loads(text)
    if not isinstance(scaling, dict) or "factor" not in scaling:
        raise UserError(
            f"""--rope_scaling takes a JSON object with a factor, like '{{"factor": 4}}'; not {text:.200}"""
        )
    if "type" in scaling:  # as model cards for transformers 4 have it
        scaling.setdefault("rope_type", scaling.pop("type"))
    if scaling.get("rope_type", KINDS[0]) not in KINDS:
        raise UserError(f"--rope_scaling takes a rope_type of {', '.join(KINDS)}, not {scaling['rope_type']!r:.40}.")
    for name in scaling.keys() - {"rope_type"}:
        if name not in NUMBER_KEYS:
            raise UserError(
                f"--rope_scaling has no setting {name!r:.40}. It takes rope_type, {', '.join(NUMBER_KEYS)}."
            )
        least = 1 if name == "factor" else 0
        if type(scaling[name]) not in (int, float) or not least <= scaling[name] < 2**31:
            raise UserError(f"--rope_scaling takes a number of {least} or more for {name}, not {scaling[name]!r:.40}.")
    return scaling | {"factor": float(scaling["factor"])}


def rope_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The rotary settings of the layers that attend to a whole row. They are empty for a model that has none."""
    rope = getattr(text_config(config), "rope_parameters", None) or {}
    return rope.get("full_attention", rope) or {}


def scaling_for(config: PreTrainedConfig, tokens: int) -> str | None:
    """A value of --rope_scaling with which the model reads so many tokens, if there is one."""
    rope = rope_of(config)
    if rope.get("rope_type") not in ("default", *KINDS):
        return None
    unscaled_positions = text_config(config).max_position_embeddings / rope.get("factor", 1)
    return json.dumps({"factor": -int(-tokens // unscaled_positions)})


def apply_scaling(config: PreTrainedConfig, scaling: dict[str, Any], label: str) -> None:
    """Edits the config. With no rope_type, the model keeps its own kind of scaling, or else takes YaRN."""
    rope = rope_of(config)
    own_kind = rope.get("rope_type")
    if own_kind not in ("default", *KINDS):
        why = f"its rope is of the kind {own_kind}" if own_kind else "it has no rotary positions"
        raise UserError(f"--rope_scaling cannot extend {label}: {why}.")
    text = text_config(config)
    kind = scaling.get("rope_type") or (KINDS[0] if own_kind == "default" else own_kind)
    unscaled_positions = text.max_position_embeddings
    if kind == own_kind:
        unscaled_positions /= rope["factor"]
    else:
        for name in rope.keys() - set(UNSCALED_KEYS):
            del rope[name]
        rope |= LLAMA3_BANDS if kind == "llama3" else {}
        if kind != "linear":
            rope[ORIGINAL_POSITIONS] = unscaled_positions
    rope |= scaling | {"rope_type": kind}
    if kind == "yarn":
        unscaled_positions = rope[ORIGINAL_POSITIONS]
    text.max_position_embeddings = int(unscaled_positions * rope["factor"])

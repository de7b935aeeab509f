"""Config and tokenizer files that mean the same to transformers 4.57 as to 5."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from dschat.utils.model.families import family_of, is_wrapper, text_config
from dschat.utils.model.files.source import RECORD_KEY
from dschat.utils.model.files.tokenizer import Tokenizer, padding_id


def _old_rope_keys(model: PreTrainedModel) -> dict[str, Any]:
    """Version 4 ignores `rope_parameters`, and would silently use its defaults."""
    rope = dict(getattr(text_config(model.config), "rope_parameters", None) or {})
    if "rope_theta" not in rope:
        return {}
    keys = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    keys |= {old: keys[new] for new, old in family_of(model).old_rope_keys.items() if new in keys}
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = text_config(model.config).rope_parameters
    return keys


def write_generation_config(settings: dict[str, Any], tokenizer: Tokenizer, folder: Path, stop_ids: list[int]) -> Any:
    """The folder's own sampling defaults stay. Returns `eos_token_id` as it was written."""
    listed = settings.get("eos_token_id")
    ids = list(dict.fromkeys([*(stop_ids or (listed if isinstance(listed, list) else [])), tokenizer.eos_token_id]))
    settings = {name: value for name, value in settings.items() if name != "_from_model_config"}
    settings |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": ids if len(ids) > 1 else ids[0]}
    (folder / "generation_config.json").write_text(
        json.dumps(settings | {"pad_token_id": padding_id(tokenizer)}, indent=2)
    )
    return settings["eos_token_id"]


def write_config(
    model: PreTrainedModel, tokenizer: Tokenizer, folder: Path, dtype: str, record: dict[str, Any],
    generation_settings: dict[str, Any] | None = None,
) -> None:  # fmt: skip
    """The record's `stop_ids` go where transformers looks for them."""
    settings, record = json.loads(model.config.to_json_string()), dict(record)
    stop_ids = record.pop("stop_ids", [])
    settings |= {"dtype": dtype, "torch_dtype": dtype, "_name_or_path": tokenizer.name_or_path, RECORD_KEY: record}
    for own in (settings, settings.get("text_config") or {}):
        own.pop("quantization_config", None)
    text = settings["text_config"] if is_wrapper(model.config) else settings
    text |= {"dtype": dtype} | _old_rope_keys(model)
    if model.can_generate():
        eos = write_generation_config(generation_settings or {}, tokenizer, folder, stop_ids)
        settings |= {"architectures": [type(model).__name__], "eos_token_id": eos}
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True))


def write_tokenizer(tokenizer: Tokenizer, folder: Path, with_vocabulary_files: bool) -> None:
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_bytes())
    if (folder / "tokenizer.json").exists() and "auto_map" not in settings:
        # Both versions know this class, and it takes tokenizer.json as it is; family classes rebuild parts of it.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        for rebuilding in ("add_bos_token", "add_eos_token"):
            settings.pop(rebuilding, None)
        if with_vocabulary_files:
            tokenizer.backend_tokenizer.model.save(str(folder))
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if not settings.get("pad_token") and tokenizer.eos_token:
        settings["pad_token"] = tokenizer.eos_token
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False), encoding="utf-8")

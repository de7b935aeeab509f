"""Config and tokenizer files that mean the same to transformers 4.57 as to 5."""

import json
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedModel

from dschat.utils.model.families import family_of, is_wrapper, text_config
from dschat.utils.model.files import saved_template
from dschat.utils.model.files.source import HEAD_KEY, RECORD_KEY
from dschat.utils.model.files.tokenizer import Tokenizer, padding_id
from dschat.utils.overriding import overridden


def _old_rope_keys(model: PreTrainedModel) -> dict[str, Any]:
    """Returns the rotary settings under the names of transformers 4.

    That version ignores `rope_parameters`, and would silently use its defaults.
    """
    rope = dict(getattr(text_config(model.config), "rope_parameters", None) or {})
    if "rope_theta" not in rope:
        return {}
    keys = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    keys |= {old: keys[new] for new, old in family_of(model).old_rope_keys.items() if new in keys}
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = text_config(model.config).rope_parameters
    return keys


def write_generation_config(settings: dict[str, Any], tokenizer: Tokenizer, folder: Path, stop_ids: list[int]) -> Any:
    """Writes the model's sampling defaults with the run's special tokens. Returns `eos_token_id` as written."""
    if not stop_ids and isinstance(settings.get("eos_token_id"), list):
        stop_ids = settings["eos_token_id"]
    eos_ids = list(dict.fromkeys([*stop_ids, tokenizer.eos_token_id]))
    settings = dict(settings)
    settings.pop("_from_model_config", None)
    settings["bos_token_id"] = tokenizer.bos_token_id
    settings["eos_token_id"] = eos_ids if len(eos_ids) > 1 else eos_ids[0]
    settings["pad_token_id"] = padding_id(tokenizer)
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2))
    return settings["eos_token_id"]


def _as_classifier(model: PreTrainedModel, tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Edits a value model's settings so that transformers loads it as a classifier with one label."""
    known = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(model.config), None)
    settings["architectures"] = [known.__name__ if known else "ValueModelForSequenceClassification"]
    settings |= {"id2label": {"0": "score"}, "label2id": {"score": 0}}
    # A classifier is read at the last token that is not padding, and a value head before any closing EOS.
    pad_id = tokenizer.pad_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    for section in (settings, settings.get("text_config") or {}):
        section["pad_token_id"] = pad_id
    settings[RECORD_KEY][HEAD_KEY] = True


def write_config(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    folder: Path,
    dtype: str,
    record: dict[str, Any],
    generation_settings: dict[str, Any] | None = None,
    is_classifier: bool = False,
) -> None:
    """Writes config.json, and for a language model generation_config.json, which gets the record's `stop_ids`."""
    settings = json.loads(model.config.to_json_string())
    record = dict(record)
    stop_ids = record.pop("stop_ids", [])
    settings |= {
        "dtype": dtype,
        "torch_dtype": dtype,
        "_name_or_path": tokenizer.name_or_path,
        RECORD_KEY: record,
    }
    for section in (settings, settings.get("text_config") or {}):
        section.pop("quantization_config", None)
    text_settings = settings["text_config"] if is_wrapper(model.config) else settings
    text_settings |= {"dtype": dtype} | _old_rope_keys(model)
    if model.can_generate():
        eos = write_generation_config(generation_settings or {}, tokenizer, folder, stop_ids=stop_ids)
        settings |= {"architectures": [type(model).__name__], "eos_token_id": eos}
    elif is_classifier:
        _as_classifier(model, tokenizer, settings)
    else:
        settings["architectures"] = ["RewardModel"]  # DeepSpeed-Chat's class
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True))


def write_tokenizer(
    tokenizer: Tokenizer,
    folder: Path,
    with_vocabulary_files: bool,
    record: dict[str, Any] | None = None,
    is_classifier: bool = False,
) -> None:
    """Saves the tokenizer. Its chat template gets the format in `record`, which the model was trained with."""
    template = saved_template.with_additions(tokenizer.chat_template, record or {}, is_classifier)
    with overridden(tokenizer, chat_template=template):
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
    if (is_classifier or not settings.get("pad_token")) and tokenizer.eos_token:
        settings["pad_token"] = tokenizer.eos_token
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False), encoding="utf-8")

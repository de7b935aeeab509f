"""Model folders with random weights of real shapes, and prompts of exact lengths, for the measuring scripts."""

import copy
import json
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from dschat.utils.model.families import output_width
from dschat.utils.model.files import loading
from dschat.utils.model.files.source import known_shapes
from dschat.utils.model.spec import ModelSpec

EOS = 0
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float32


TINY = "tiny-"  # before a shape's name: the same family at a size for rehearsals
TINY_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 512}
TINY_SIZES |= {"intermediate_size": 64, "ffn_dim": 64, "word_embed_proj_dim": 32, "n_inner": 64}
TINY_SIZES |= {"num_key_value_heads": 1, "head_dim": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2}


# Qwen3.5's proportions at about the size of SmolLM2-135M, with its vocabulary.
SMALL_QWEN = {"model_type": "qwen3_5_text", "hidden_size": 576, "intermediate_size": 1728, "num_hidden_layers": 24}
SMALL_QWEN |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 144, "vocab_size": 49152}
SMALL_QWEN |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "tie_word_embeddings": True}
SMALL_QWEN |= {"linear_key_head_dim": 72, "linear_value_head_dim": 72}


def config_of(shape: str, **changes: Any) -> Any:
    """A known hub id, or a `model_type`. Of an image-text model, only the text part."""
    settings = (known_shapes() | {"small-qwen3.5": SMALL_QWEN}).get(shape.removeprefix(TINY), {"model_type": shape})
    if "text_config" in settings:
        settings = settings["text_config"] | {"model_type": f"{settings['model_type']}_text"}
    settings = {name: value for name, value in settings.items() if name != "quantization_config"}
    config = AutoConfig.for_model(
        **settings | {"bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": None} | changes
    )
    if shape.startswith(TINY):
        config.update({name: size for name, size in TINY_SIZES.items() if hasattr(config, name)})
        if getattr(config, "layer_types", None):
            config.layer_types = list(dict.fromkeys(config.layer_types))
            config.num_hidden_layers = len(config.layer_types)
    return config


def save_tokenizer(folder: Path, size: int) -> None:
    """One word for each id, so that a prompt's length in words is its length in tokens."""
    words = Tokenizer(models.WordLevel({"<eos>": EOS, "<pad>": 1} | {f"w{n}": n for n in range(2, size)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<pad>").save_pretrained(folder)


Edit = Callable[[Any], None]
_unsaved: dict[str, Edit | None] = {}  # by folder, the edit of each model that is built when a run loads it


def _built(config: Any, edit: Edit | None) -> Any:
    torch.manual_seed(0)
    with DEVICE, torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
        if edit:
            edit(model)
    return model


def save_actor(
    folder: Path, config: Any, tokens: int | None = None, edit: Edit | None = None, with_weights: bool = True
) -> str:
    """Without weights, it can be loaded only by dschat, and only inside `building_unsaved_models`."""
    if not with_weights:
        folder = folder.with_name(f"{folder.name}-unsaved").resolve()
        _unsaved[str(folder)] = edit
    if not (folder / "tokenizer.json").exists():
        if with_weights:
            _built(config, edit).save_pretrained(folder, max_shard_size="4GB")
        else:
            config.save_pretrained(folder)
            save_file({"placeholder": torch.zeros(1, dtype=DTYPE)}, folder / "model.safetensors", {"format": "pt"})
        save_tokenizer(folder, tokens or config.vocab_size)
        torch.cuda.empty_cache()
    return str(folder)


def building_unsaved_models() -> AbstractContextManager[Any]:
    """On the device. Writing 16 GB to a disk, and reading it back for its digest and its weights, can take minutes."""
    read = loading._pretrained

    def build_or_read(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Any:
        if spec.source.name in _unsaved:
            return _built(copy.deepcopy(spec.source.config), _unsaved[spec.source.name])
        return read(spec, dtype, device)

    return patch.object(loading, "_pretrained", build_or_read)


def save_reward_model(folder: Path, config: Any, tokens: int | None = None) -> str:
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(1)
        with DEVICE:
            backbone = AutoModel.from_config(config, dtype=DTYPE)
        config.dschat = {"closing_text": ""}
        config.save_pretrained(folder)
        weights = {f"rwtransformer.{name}": tensor for name, tensor in backbone.state_dict().items()}
        head = torch.randn(1, output_width(config), dtype=DTYPE) / output_width(config) ** 0.5
        save_file(weights | {"v_head.weight": head}, folder / "model.safetensors", {"format": "pt"})
        save_tokenizer(folder, tokens or config.vocab_size)
        del backbone, weights
        torch.cuda.empty_cache()
    return str(folder)


def spread(count: int, shortest: int, longest: int) -> list[int]:
    lengths = [round(shortest + (longest - shortest) * n / max(1, count - 1)) for n in range(count)]
    return random.Random(0).sample(lengths, count)


def random_words(draw: random.Random, count: int) -> str:
    return "".join(f" w{draw.randrange(2, 500)}" for _ in range(count))


def save_rows(file: Path, lengths: Sequence[int], with_answers: bool = False) -> str:
    """Texts of these lengths: prompts, or a short prompt with a chosen and a rejected answer."""
    words = partial(random_words, random.Random(0))
    rows = (
        {"prompt": words(2), "chosen": words(length - 2), "rejected": words(length - 2)}
        if with_answers
        else {"prompt": words(length)}
        for length in lengths
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def read_jsonl(file: Path | str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]

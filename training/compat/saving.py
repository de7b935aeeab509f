"""DeepSpeed-Chat's two ways to save, on our model folders.

Its scripts call `save_hf_format` on rank 0 alone and then, under ZeRO-3, `save_zero_three_model` on every rank.
A script may also have every rank call `save_hf_format`. Rank 0 cannot tell these apart, so the others say which they
have called.
"""

import atexit
import os
import sys
import time
from pathlib import Path
from typing import Any

from dschat.compat.model_utils import packed_view
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine.zero import save_on_all_ranks
from dschat.utils.errors import ERROR_PREFIX, RunError
from dschat.utils.job import ranks
from dschat.utils.model.files.tokenizer import Tokenizer, find_tokenizer

PATIENCE_S = 60  # Rank 0 waits this long for the other ranks, which may be waiting for it at a barrier.
# By folder, the tokenizer and the save format that `save_hf_format` was given.
_requests: dict[Path, tuple[Tokenizer, str]] = {}
_postponed: set[Path] = set()  # the folders that wait for `save_zero_three_model`
_sharded_saves = 0  # This count gives each save of a sharded model its own key in the ranks' store.


def _is_sharded(model: Any) -> bool:
    if ranks.count() <= 1:
        return False
    return any(internals.is_sharded(parameter) for parameter in packed_view(model).parameters())


def _store_key() -> str:
    return f"save/{_sharded_saves}"


def _first_answer(answer: str) -> bytes:
    """Answers whether all ranks are in `save_hf_format`. The first answer of any rank stands, and is returned."""
    return ranks.shared_store().compare_set(_store_key(), "", answer)


def _all_ranks_call() -> bool:
    """Says whether every rank has called `save_hf_format`. Rank 0 waits for another rank to tell it."""
    if ranks.rank() > 0:
        if _first_answer("yes") != b"yes":
            raise RunError(f"Rank {ranks.rank()} called save_hf_format long after rank 0. Add a barrier.")
        return True
    deadline = time.monotonic() + PATIENCE_S
    while not ranks.shared_store().check([_store_key()]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return _first_answer("no") == b"yes"


def _save(model: Any, folder: Path) -> None:
    global _sharded_saves
    packed = packed_view(model, to_save=True)
    if folder in _requests:
        tokenizer, save_format = _requests[folder]
    else:
        tokenizer = find_tokenizer(packed.spec.source)
        save_format = "safetensors"
    _postponed.discard(folder)
    if _is_sharded(model):
        _sharded_saves += 1
    averaged = getattr(model, "parts", {})  # Only the engine's average of the weights has these.
    save_on_all_ranks(packed, averaged, tokenizer, folder=folder, save_format=save_format)


def save_hf_format(model: Any, tokenizer: Tokenizer, args: Any, sub_folder: str = "") -> None:
    """Saves one of an engine's models, or one from `create_hf_model` or `create_critic_model`.

    Under ZeRO-3, if rank 0 alone calls it, the folder is written by the `save_zero_three_model` that follows.
    """
    folder = Path(args.output_dir, sub_folder).resolve()
    _requests[folder] = (tokenizer, getattr(args, "save_format", "safetensors"))
    if _is_sharded(model) and not _all_ranks_call():
        _postponed.add(folder)
    else:
        _save(model, folder)


def save_zero_three_model(model: Any, global_rank: int, save_dir: str, zero_stage: int = 0) -> None:
    """Saves a model, and must be called by every rank. The model itself shows whether it is sharded."""
    if _is_sharded(model):
        _first_answer("no")
    elif ranks.rank() > 0:
        return
    _save(model, Path(save_dir).resolve())


@atexit.register
def _refuse_to_end_unsaved() -> None:
    if _postponed:
        print(
            f"{ERROR_PREFIX}No model was saved in {min(_postponed)}. Under ZeRO-3, every rank must call "
            "save_zero_three_model after rank 0's save_hf_format.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

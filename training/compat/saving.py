"""DeepSpeed-Chat's two ways to save, on our model folders.

Its scripts call `save_hf_format` on rank 0 alone and then, under ZeRO-3, `save_zero_three_model` on every rank. Release
0.1 had every rank call `save_hf_format`. Rank 0 cannot tell these apart, so the others say which they have called.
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

PATIENCE_S = 60  # for the other ranks, which may be waiting for rank 0 at a barrier
_asked: dict[Path, tuple[Tokenizer, str]] = {}  # by folder: what `save_hf_format` was given
_put_off: set[Path] = set()
_gathered_saves = 0


def _is_shared(model: Any) -> bool:
    return ranks.count() > 1 and any(map(internals.is_sharded, packed_view(model).parameters()))


def _first_answer(answer: str) -> bytes:
    """On whether all ranks are in `save_hf_format`."""
    return ranks.shared_store().compare_set(f"save/{_gathered_saves}", "", answer)


def _all_ranks_call() -> bool:
    if ranks.rank() > 0:
        if _first_answer("yes") != b"yes":
            raise RunError(f"Rank {ranks.rank()} called save_hf_format long after rank 0. Add a barrier.")
        return True
    deadline = time.monotonic() + PATIENCE_S
    while not ranks.shared_store().check([f"save/{_gathered_saves}"]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return _first_answer("no") == b"yes"


def _save(model: Any, folder: Path) -> None:
    global _gathered_saves
    packed = packed_view(model, to_save=True)
    tokenizer, save_format = _asked.get(folder) or (find_tokenizer(packed.spec.source), "safetensors")
    _put_off.discard(folder)
    _gathered_saves += _is_shared(model)
    save_on_all_ranks(packed, getattr(model, "parts", {}), tokenizer, folder, save_format)


def save_hf_format(model: Any, tokenizer: Tokenizer, args: Any, sub_folder: str = "") -> None:
    """Takes one of an engine's models, or one from `create_hf_model` or `create_critic_model`.

    Under ZeRO-3, if rank 0 alone calls it, the folder is written by the `save_zero_three_model` that follows.
    """
    folder = Path(args.output_dir, sub_folder).resolve()
    _asked[folder] = tokenizer, getattr(args, "save_format", "safetensors")
    if _is_shared(model) and not _all_ranks_call():
        return _put_off.add(folder)
    _save(model, folder)


def save_zero_three_model(model: Any, global_rank: int, save_dir: str, zero_stage: int = 0) -> None:
    """Every rank calls it. The model itself shows whether it is sharded."""
    if _is_shared(model):
        _first_answer("no")
    elif ranks.rank() > 0:
        return
    _save(model, Path(save_dir).resolve())


@atexit.register
def _refuse_to_end_unsaved() -> None:
    if _put_off:
        print(
            f"{ERROR_PREFIX}No model was saved in {min(_put_off)}. Under ZeRO-3, every rank must call "
            "save_zero_three_model after rank 0's save_hf_format.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

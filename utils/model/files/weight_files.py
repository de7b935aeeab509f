"""Writing a stream of tensors as weight files, holding one shard at a time."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 2**31
Tensors = Iterable[tuple[str, Tensor]]
Rename = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def _on_host(tensor: Tensor) -> Tensor:
    # A copy even on CPU: ZeRO's parameters are views of one buffer, which a file must not hold whole.
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def drain(tensors: Tensors) -> None:
    """Ranks that do not write still take part in gathering."""
    for _ in tensors:
        pass


def write_shards(tensors: Tensors, folder: Path | None, rename: Rename = dict) -> None:
    """model.safetensors, or numbered shards with an index. With no folder, nothing is written."""
    if folder is None:
        return drain(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    shard: dict[str, Tensor] = {}
    written: list[list[str]] = []
    size = total = 0

    def flush() -> None:
        renamed = {name: tensor.contiguous() for name, tensor in rename(shard).items()}
        save_file(renamed, folder / f"{len(written)}.part", {"format": "pt"})
        written.append(list(renamed))
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        shard[name] = _on_host(tensor)
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    files = [f"model-{number + 1:05}-of-{len(written):05}.safetensors" for number in range(len(written))]
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / (file if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        weight_map = {name: file for file, names in zip(files, written, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def write_one_file(tensors: Tensors, file: Path | None, rename: Rename = dict) -> None:
    """For layouts that have no shards; it holds all the tensors in host RAM."""
    if file is None:
        return drain(tensors)
    file.parent.mkdir(parents=True, exist_ok=True)
    whole = rename({name: _on_host(tensor) for name, tensor in tensors})
    if file.suffix == ".safetensors":
        save_file(whole, file, {"format": "pt"})
    else:
        torch.save(whole, file)

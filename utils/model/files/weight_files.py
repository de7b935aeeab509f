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
    # The tensor is copied even on CPU: ZeRO's parameters are views of one buffer, which a file must not hold whole.
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def drain(tensors: Tensors) -> None:
    """Runs through the tensors without writing them, since every rank must take part in gathering."""
    for _ in tensors:
        pass


def write_shards(tensors: Tensors, folder: Path | None, rename: Rename = dict) -> None:
    """Writes model.safetensors, or numbered shards with an index. With no folder, nothing is written."""
    if folder is None:
        return drain(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    shard: dict[str, Tensor] = {}
    names_by_shard: list[list[str]] = []
    shard_bytes = 0
    total_bytes = 0

    def flush() -> None:
        renamed = {name: tensor.contiguous() for name, tensor in rename(shard).items()}
        save_file(renamed, folder / f"{len(names_by_shard)}.part", {"format": "pt"})
        names_by_shard.append(list(renamed))
        shard.clear()

    for name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            shard_bytes = 0
        shard[name] = _on_host(tensor)
        shard_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()
    _name_shards(folder, names_by_shard, total_bytes)


def _name_shards(folder: Path, names_by_shard: list[list[str]], total_bytes: int) -> None:
    """Gives the written parts their final names, which say how many there are, and writes their index."""
    count = len(names_by_shard)
    if count == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(names_by_shard):
        file_name = f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / f"{number}.part").rename(folder / file_name)
        weight_map.update(dict.fromkeys(names, file_name))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def write_one_file(tensors: Tensors, file: Path | None, rename: Rename = dict) -> None:
    """Writes a layout that has no shards, which takes holding all the tensors in host RAM."""
    if file is None:
        return drain(tensors)
    file.parent.mkdir(parents=True, exist_ok=True)
    whole = rename({name: _on_host(tensor) for name, tensor in tensors})
    if file.suffix == ".safetensors":
        save_file(whole, file, {"format": "pt"})
    else:
        torch.save(whole, file)

"""Model folders: weights with LoRA merged, gathered and written piece by piece, and the adapter alone."""

import copy
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from dschat.utils.errors import Diverged, RunError, brief
from dschat.utils.model import lora
from dschat.utils.model.files import portable
from dschat.utils.model.files.source import WEIGHT_FILES
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.model.files.towers import PROCESSOR_FILES
from dschat.utils.model.files.weight_files import flush_to_disk, write_one_file, write_shards
from dschat.utils.model.four_bit import dequantized, is_four_bit
from dschat.utils.model.packed import PackedModel, ValueModel

Fetch = Callable[[str, Tensor], Tensor]  # from a parameter's name and the parameter to the whole tensor to save
MERGE_ROWS = 1024


@dataclass(frozen=True)
class ModelWriter:
    model: PackedModel
    tokenizer: Tokenizer
    dtype: torch.dtype
    fetch: Fetch = lambda name, parameter: parameter.data

    def save(self, folder: Path, save_format: str, writes: bool = True) -> None:
        """Every rank calls this, and one `writes`. Files replace those of an earlier model only once all exist."""
        staging = folder / ".saving"
        try:
            if writes:
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir(parents=True)
            self._write(staging if writes else None, save_format)
            if writes:
                _move_in(staging, folder)
        except (OSError, SafetensorError) as error:
            raise RunError(f"The model could not be saved in {folder}: {brief(error)}") from None
        finally:
            if writes:
                shutil.rmtree(staging, ignore_errors=True)

    def _write(self, folder: Path | None, save_format: str) -> None:
        as_bin = save_format == "bin"
        weights = self._merged_weights(with_tied=as_bin)
        if as_bin:
            write_one_file(weights, folder and folder / "pytorch_model.bin", self._stored_names)
        else:
            write_shards(weights, folder, self._stored_names)
        if has_adapters := bool(lora.lora_layers(self.model)):
            write_one_file(self._adapter_weights(), folder and folder / "adapter" / "adapter_model.safetensors")
        if folder:
            spec, dtype = self.model.spec, str(self.dtype).partition(".")[2]
            portable.write_config(
                self.model.model, self.tokenizer, folder, dtype, spec.record, spec.source.generation_settings
            )
            portable.write_tokenizer(self.tokenizer, folder, with_vocabulary_files=as_bin)
            for file in (*spec.source.code_files(), *self._processor_files()):
                shutil.copyfile(file, folder / file.name)
            if has_adapters:
                self._write_adapter_settings(folder / "adapter")

    def _processor_files(self) -> list[Path]:
        """They tell an image-text model how to read images."""
        names = PROCESSOR_FILES if self.model.aside else ()
        return [file for name in names if (file := self.model.spec.source.base.file(name))]

    def _values(self, name: str, parameter: Tensor) -> Tensor:
        return dequantized(parameter) if is_four_bit(parameter) else self.fetch(name, parameter)

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.dtype)
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise Diverged(f"The weight {name} is not finite, so the model was not saved.")
        return tensor

    def _merged_weights(self, with_tied: bool) -> Iterator[tuple[str, Tensor]]:
        layers = {lora.adapted_weight(layer): (name, layer) for name, layer in lora.lora_layers(self.model).items()}
        parameters = dict(self.model.named_parameters())
        first_names = {parameter: name for name, parameter in parameters.items()}
        for name, parameter in self.model.named_parameters(remove_duplicate=not with_tied):
            if lora.is_adapter(name):
                continue
            tensor = self._values(first_names[parameter], parameter)
            if parameter in layers:
                owner, layer = layers[parameter]
                matrices = (f"{owner}.lora_{side}.{lora.ADAPTER}.weight" for side in "AB")
                down, up = (self.fetch(matrix, parameters[matrix]).to(tensor.device) for matrix in matrices)
                tensor = tensor.to(self.dtype, copy=True)
                step = MERGE_ROWS if tensor.ndim == 2 else 1  # one expert at a time
                for start in range(0, len(tensor), step):
                    rows = slice(start, start + step)
                    tensor[rows] += lora.weight_update(layer, down, up, rows)
            holder = self.model.get_submodule(name.rpartition(".")[0])
            if is_four_bit(parameter) and getattr(holder, "source_cls", None) is Conv1D:
                tensor = tensor.T  # quantizing made a Linear of GPT-2's transposed layer
            yield lora.unwrapped(name), self._checked(name, tensor)
        for name, module in self.model.named_modules():
            for local, buffer in module.named_buffers(recurse=False):
                if local not in module._non_persistent_buffers_set:
                    yield lora.unwrapped(f"{name}.{local}"), buffer
        for name, tensor in self.model.aside.items():
            yield f"model.{name}", tensor

    def _stored_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The names of the family's hub files; for a value model, those of DeepSpeed-Chat's step 2."""
        if isinstance(self.model, ValueModel):
            return {
                name.replace("model.", "rwtransformer.", name.startswith("model.")): t for name, t in tensors.items()
            }
        return revert_weight_conversion(
            self.model.model, {name.removeprefix("model."): t for name, t in tensors.items()}
        )

    def _adapter_weights(self) -> Iterator[tuple[str, Tensor]]:
        """With everything else that differs from the base model; peft loads such weights by name."""
        inherited = (
            set(lora.stored_parameters(self.model, self.model.spec.source).values())
            if self.model.spec.source.adapter
            else set()
        )
        if self.model.spec.new_ending:
            inherited |= set(self.model.model.get_output_embeddings().parameters())
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad or parameter in inherited:
                yield lora.PEFT_PREFIX + lora.saved_name(name), self._checked(name, self._values(name, parameter))

    def _write_adapter_settings(self, folder: Path) -> None:
        settings = copy.copy(self.model.model.peft_config[lora.ADAPTER])
        settings.base_model_name_or_path = self.model.spec.source.base.name
        settings.task_type = None if isinstance(self.model, ValueModel) else "CAUSAL_LM"
        lora.name_targets_in_full(settings, self.model)
        source, record = self.model.spec.source, dict(self.model.spec.record)
        stop_ids = record.pop("stop_ids", [])
        if not isinstance(self.model, ValueModel):
            settings.modules_to_save = (source.adapter or {}).get("modules_to_save")  # peft unties the head by them
            portable.write_generation_config(source.generation_settings, self.tokenizer, folder, stop_ids)
        settings.save_pretrained(folder)
        (folder / "dschat.json").write_text(json.dumps(record))
        portable.write_tokenizer(self.tokenizer, folder, with_vocabulary_files=False)


def _move_in(staging: Path, folder: Path) -> None:
    """Nothing of an earlier model goes before the new one is on the disk."""
    for file in staging.rglob("*"):
        flush_to_disk(file)
    patterns = (*WEIGHT_FILES, "model-*-of-*.safetensors", "pytorch_model-*-of-*.bin", "chat_template.jinja")
    stale = [file for pattern in patterns for file in folder.glob(pattern) if not (staging / file.name).exists()]
    if (folder / "adapter" / "dschat.json").exists():
        shutil.rmtree(folder / "adapter")
    shutil.copytree(staging, folder, copy_function=shutil.move, dirs_exist_ok=True)
    for file in stale:
        file.unlink()

"""Saves a model folder: the weights with LoRA merged, gathered piece by piece, and the adapter alone."""

import copy
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from dschat.utils.errors import Diverged, RunError, brief
from dschat.utils.model import lora
from dschat.utils.model.files import portable
from dschat.utils.model.files.card import write_card
from dschat.utils.model.files.source import LICENCE_FILES, WEIGHT_FILES
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.model.files.weight_files import flush_to_disk, write_one_file, write_shards
from dschat.utils.model.four_bit import dequantized, is_four_bit
from dschat.utils.model.merging import merge_into
from dschat.utils.model.packed import PackedModel, ValueModel

# A `Fetch` takes a parameter's name and the parameter, and returns the whole tensor to save.
Fetch = Callable[[str, Tensor], Tensor]


def _classifier_name(backbone_prefix: str, name: str) -> str:
    if name == "v_head.weight":
        return "score.weight"
    return f"{backbone_prefix}.{name.removeprefix('model.')}"


def _deepspeed_chat_name(name: str) -> str:
    if name.startswith("model."):
        return "rwtransformer." + name.removeprefix("model.")
    return name


@dataclass(frozen=True)
class ModelWriter:
    """Saves a model and its tokenizer as a folder that transformers can load."""

    model: PackedModel
    tokenizer: Tokenizer
    dtype: torch.dtype
    fetch: Fetch = lambda name, parameter: parameter.data
    # A value model's safetensors always have a classifier's layout. This asks for it in any format.
    as_classifier: bool = False

    def save(self, folder: Path, save_format: str, writes: bool = True) -> None:
        """Every rank calls this, and one rank `writes`. The files replace an earlier model only once all exist."""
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
        """A rank with no folder only takes part in gathering the weights."""
        as_bin = save_format == "bin"
        is_classifier = isinstance(self.model, ValueModel) and (self.as_classifier or not as_bin)
        has_adapters = bool(lora.lora_layers(self.model)) and not self.as_classifier
        weights = self._merged_weights(with_tied=as_bin)
        rename = partial(self._stored_names, is_classifier)
        if as_bin:
            write_one_file(weights, folder / "pytorch_model.bin" if folder else None, rename)
        else:
            write_shards(weights, folder, rename)
        if has_adapters:
            adapter_file = folder / "adapter" / "adapter_model.safetensors" if folder else None
            write_one_file(self._adapter_weights(), adapter_file)
        if folder:
            self._write_settings(folder, as_bin, is_classifier)
            if has_adapters:
                self._write_adapter_settings(folder / "adapter")

    def _write_settings(self, folder: Path, as_bin: bool, is_classifier: bool) -> None:
        """Writes everything but the weights: configs, the tokenizer, side files and the card."""
        spec = self.model.spec
        base = spec.source.base
        hub_id = spec.source.record.get("base_model") if base.is_local else base.name
        record = spec.record | {"base_model": hub_id}
        portable.write_config(
            self.model.model,
            self.tokenizer,
            folder,
            dtype=str(self.dtype).removeprefix("torch."),
            record=record,
            generation_settings=spec.source.generation_settings,
            is_classifier=is_classifier,
        )
        portable.write_tokenizer(
            self.tokenizer, folder, with_vocabulary_files=as_bin, record=record, is_classifier=is_classifier
        )
        self._copy_side_files(folder)
        write_card(replace(spec, record=record), folder, in_original_layout=not is_classifier)

    def _copy_side_files(self, folder: Path) -> None:
        source = self.model.spec.source
        template = folder / "chat_template.jinja"
        for file in (*source.code_files(), *source.base.side_files):
            target = folder / file.name
            if file.name == "chat_template.json" and template.exists():
                # An image-text processor looks in this file first, so it gets the saved template.
                target.write_text(json.dumps({"chat_template": template.read_text(encoding="utf-8")}))
            elif not target.exists():
                shutil.copyfile(file, target)

    def _whole_tensor(self, name: str, parameter: Tensor) -> Tensor:
        return dequantized(parameter) if is_four_bit(parameter) else self.fetch(name, parameter)

    def _cast_and_check(self, name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.dtype)
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise Diverged(f"The weight {name} is not finite, so the model was not saved.")
        return tensor

    def _merged_weights(self, with_tied: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor of the model by name, with adapters merged. `with_tied` repeats tied weights."""
        lora_layers = lora.lora_layers(self.model)
        adapted = {lora.adapted_weight(layer): name for name, layer in lora_layers.items()}
        parameters = dict(self.model.named_parameters())
        first_names = {parameter: name for name, parameter in parameters.items()}
        for name, parameter in self.model.named_parameters(remove_duplicate=not with_tied):
            if lora.is_adapter(name):
                continue
            tensor = self._whole_tensor(first_names[parameter], parameter)
            if parameter in adapted:
                layer_name = adapted[parameter]
                down_name = f"{layer_name}.lora_A.{lora.ADAPTER}.weight"
                up_name = f"{layer_name}.lora_B.{lora.ADAPTER}.weight"
                down = self.fetch(down_name, parameters[down_name])
                up = self.fetch(up_name, parameters[up_name])
                tensor = tensor.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
                merge_into(tensor, layer_name, lora_layers[layer_name], down, up)
            holder = self.model.get_submodule(name.rpartition(".")[0])
            if is_four_bit(parameter) and getattr(holder, "source_cls", None) is Conv1D:
                tensor = tensor.T  # Quantizing made a Linear of GPT-2's transposed layer.
            yield lora.unwrapped(name), self._cast_and_check(name, tensor)
        for name, module in self.model.named_modules():
            for buffer_name, buffer in module.named_buffers(recurse=False):
                if buffer_name not in module._non_persistent_buffers_set:
                    yield lora.unwrapped(f"{name}.{buffer_name}"), buffer
        for name, tensor in self.model.unread_weights.items():
            yield f"model.{name}", tensor

    def _stored_names(self, is_classifier: bool, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Names tensors as the family's hub files do. A value model gets a classifier's names, or DeepSpeed-Chat's."""
        if not isinstance(self.model, ValueModel):
            unprefixed = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
            return revert_weight_conversion(self.model.model, unprefixed)
        prefix = self.model.model.base_model_prefix
        rename = partial(_classifier_name, prefix) if is_classifier else _deepspeed_chat_name
        return {rename(name): tensor for name, tensor in tensors.items()}

    def _adapter_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the adapters, and every other weight that differs from the base model. peft loads those by name."""
        spec = self.model.spec
        changed_earlier: set[Tensor] = set()
        if spec.source.adapter:
            changed_earlier.update(lora.stored_parameters(self.model, spec.source).values())
        if spec.new_ending:
            changed_earlier.update(self.model.model.get_output_embeddings().parameters())
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad or parameter in changed_earlier:
                tensor = self._cast_and_check(name, self._whole_tensor(name, parameter))
                yield lora.PEFT_PREFIX + lora.saved_name(name), tensor

    def _write_adapter_settings(self, folder: Path) -> None:
        source = self.model.spec.source
        settings = copy.copy(self.model.model.peft_config[lora.ADAPTER])
        settings.base_model_name_or_path = source.base.name
        settings.revision = source.base.revision
        settings.task_type = None if isinstance(self.model, ValueModel) else "CAUSAL_LM"
        lora.name_targets_in_full(settings, self.model)
        record = dict(self.model.spec.record)
        stop_ids = record.pop("stop_ids", [])
        if source.rope_scalings:  # An adapter has no config of its own.
            record["rope_scalings"] = source.rope_scalings
        if not isinstance(self.model, ValueModel):
            # peft unties the head from the embeddings by this list.
            settings.modules_to_save = (source.adapter or {}).get("modules_to_save")
            portable.write_generation_config(source.generation_settings, self.tokenizer, folder, stop_ids=stop_ids)
        settings.save_pretrained(folder)
        (folder / "dschat.json").write_text(json.dumps(record))
        portable.write_tokenizer(self.tokenizer, folder, with_vocabulary_files=False, record=record)


def _move_in(staging: Path, folder: Path) -> None:
    """Moves the staged files into the folder. Nothing of an earlier model goes before they are on the disk."""
    for file in staging.rglob("*"):
        flush_to_disk(file)
    patterns = (*WEIGHT_FILES, "model-*-of-*.safetensors", "pytorch_model-*-of-*.bin", "chat_template.jinja")
    earlier_files = [file for pattern in patterns for file in folder.glob(pattern)]
    stale = [file for file in earlier_files if not (staging / file.name).exists()]
    for name in ("README.md", *LICENCE_FILES):
        if (folder / name).exists():  # The user's file is kept.
            (staging / name).unlink(missing_ok=True)
    if (folder / "adapter" / "dschat.json").exists():
        shutil.rmtree(folder / "adapter")
    shutil.copytree(staging, folder, copy_function=shutil.move, dirs_exist_ok=True)
    for file in stale:
        file.unlink()

"""A model folder or hub id: its config at once, its weights only when asked for."""

import copy
import json
import pickle
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from dschat.utils.errors import UserError, brief
from dschat.utils.job import watchdog

Kind = Literal["language", "value", "linear_classifier", "classifier", "unknown"]
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
RECORD_KEY = "dschat"  # what we add to a saved config.json


class NoWeights(UserError):
    pass


def known_shapes() -> dict[str, dict[str, Any]]:
    return json.loads(Path(__file__).with_name("shapes.json").read_bytes())


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Maps the file, so only the tensors that are used take memory."""
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise UserError(f"{file} is not a plain file of weights. Pickled code is never loaded.") from None
    except (SafetensorError, RuntimeError, EOFError, OSError) as error:
        raise UserError(f"{file} is damaged or incomplete: {brief(error)}") from None


class ModelSource:
    """When `planning`, no weights are downloaded, and a hub model of known shape needs no network at all."""

    def __init__(self, name: str, flag: str, trust_remote_code: bool = False, planning: bool = False) -> None:
        self.is_local = Path(name).is_dir()
        self.name = str(Path(name).resolve()) if self.is_local else name
        self.label = f"{flag} {name}"
        self.flag, self.trust_remote_code = flag, trust_remote_code
        if not self.is_local and (Path(name).exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise UserError(f"{self.label}: there is no such folder.")
        self.planning = planning
        self.known_shape = known_shapes().get(name) if planning and not self.is_local else None
        self.settings = self.known_shape or self.read_json("config.json")
        self.adapter = None if self.settings else self.read_json("adapter_config.json")
        self.base = self._base_of(self.adapter) if self.adapter else self
        if self.adapter:
            self.settings = self.base.settings | {RECORD_KEY: self.base.record | self.read_json("dschat.json")}
        elif not self.settings and self.is_local:
            raise UserError(f"{self.label} has no config.json. Step 3 saves its models below actor/ and critic/.")
        elif not self.settings:
            raise UserError(
                f"{self.label} is no folder, is not in the cache, and could not be fetched from the hub. "
                f"If it is a hub id, run `hf download {name}` where there is a network, and unset HF_HUB_OFFLINE."
            )

    def _base_of(self, adapter: dict[str, Any]) -> "ModelSource":
        if adapter.get("peft_type") != "LORA" or not adapter.get("base_model_name_or_path"):
            raise UserError(f"{self.label}: adapter_config.json must be LoRA's, and name its base_model_name_or_path.")
        name = adapter["base_model_name_or_path"]
        return ModelSource(name, f"{self.label}: its base model", self.trust_remote_code, self.planning)

    def file(self, filename: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.name, filename)).exists() else None
        if self.known_shape:
            return None
        try:
            with watchdog.patient():
                return Path(hf_hub_download(self.name, filename))
        except hub_errors.GatedRepoError:
            raise UserError(
                f"{self.label} is gated. Accept its terms at "
                f"https://huggingface.co/{self.name}, then run `hf auth login`."
            ) from None
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            raise UserError(
                f"{self.label} is neither a folder nor a model on the hub. Check the spelling; "
                "for a private model, run `hf auth login`."
            ) from None
        except (hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError):
            return None

    def read_json(self, filename: str) -> dict[str, Any]:
        file = self.file(filename)
        try:
            return json.loads(file.read_bytes()) if file else {}
        except ValueError as error:
            raise UserError(f"{file} is not valid JSON: {error}") from None

    @property
    def record(self) -> dict[str, Any]:
        return self.settings.get(RECORD_KEY, {})

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        """Its stop ids and sampling defaults."""
        return self.read_json("generation_config.json") or (self.base.generation_settings if self.adapter else {})

    @property
    def quantization(self) -> str | None:
        """The method by which its weights are stored as codes."""
        settings = self.text_settings.get("quantization_config")
        return settings.get("quant_method", "bitsandbytes") if settings else None  # the oldest folders name none

    @property
    def text_settings(self) -> dict[str, Any]:
        """With those of an image-text model's text part, where the outer ones say nothing."""
        inner = self.settings.get("text_config") or {}
        return inner | {name: value for name, value in self.settings.items() if value is not None}

    @property
    def has_own_code(self) -> bool:
        return "auto_map" in self.settings and self.settings.get("model_type") not in CONFIG_MAPPING

    def code_files(self) -> list[Path]:
        config = self.base.file("config.json") if "auto_map" in self.settings else None
        return sorted(config.parent.glob("*.py")) if config else []

    @cached_property
    def config(self) -> PreTrainedConfig:
        if self.base.known_shape:
            return AutoConfig.for_model(**copy.deepcopy(self.base.known_shape))
        if self.has_own_code and not self.trust_remote_code:
            raise UserError(f"{self.label} comes with its own code. Read it, then pass --trust_remote_code to run it.")
        try:
            return AutoConfig.from_pretrained(self.base.name, trust_remote_code=self.trust_remote_code)
        except (ValueError, OSError) as error:
            raise UserError(f"{self.label}: transformers cannot read its config: {brief(error)}") from None

    @cached_property
    def weight_files(self) -> list[Path]:
        names = ADAPTER_FILES if self.adapter else WEIGHT_FILES
        found = next(filter(None, map(self.file, names)), None)
        if found is None:
            raise NoWeights(f"{self.label} has no weights ({', '.join(names)}), or they are not in the cache.")
        if found.suffix != ".json":
            return [found]
        shards = {name: self.file(name) for name in sorted(set(self.read_json(found.name)["weight_map"].values()))}
        if missing := [name for name, file in shards.items() if file is None]:
            raise UserError(f"{self.label} lacks the weight files {', '.join(missing)}.")
        return [file for file in shards.values() if file]

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for file in self.weight_files for name, tensor in read_tensors(file).items()}

    @cached_property
    def kind(self) -> Kind:
        """Told by the weights' names: DeepSpeed-Chat's reward folders keep a language model's config."""
        try:
            names = self.tensors().keys() if self.is_local or not self.planning else None
        except NoWeights:
            names = None
        if names is None:  # a plan needs no weights, and a run says that they are missing when it loads them
            classifies = "SequenceClassification" in "".join(self.settings.get("architectures") or [])
            if not classifies:
                return "unknown"
            return "classifier" if "bert" in self.config.model_type else "linear_classifier"
        if any(name.endswith("v_head.weight") for name in names):
            return "value"
        if "score.weight" in names or "base_model.model.score.weight" in names:
            return "linear_classifier"
        if any(name.startswith(("classifier.", "classification_head.", "sequence_summary.")) for name in names):
            return "classifier"
        return self.base.kind if self.adapter else "language"

    @cached_property
    def digest(self) -> str:
        """Of the content alone, so that a copied or touched folder is the same model."""
        digest = xxhash.xxh3_128(self.base.digest.encode() if self.adapter else b"")
        incidental = ("_name_or_path", "transformers_version")
        digest.update(
            json.dumps({k: v for k, v in self.settings.items() if k not in incidental}, sort_keys=True).encode()
        )
        for file in self.weight_files:
            with file.open("rb") as stream:
                while piece := stream.read(2**22):
                    digest.update(piece)
        return digest.hexdigest()

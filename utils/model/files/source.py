"""Reads a model folder or hub id: its config at once, and its weights only when they are asked for."""

import copy
import json
import pickle
import zipfile
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from dschat.utils import log
from dschat.utils.errors import UserError, brief
from dschat.utils.job import watchdog
from dschat.utils.model.rope_scaling import apply_scaling, parse_scaling, rope_of

Kind = Literal["language", "value", "linear_classifier", "classifier", "unknown"]
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
RECORD_KEY = "dschat"  # dschat adds its record to a saved config.json under this key.
# This key of the record says that dschat trained the weights, although they have a classifier's names.
HEAD_KEY = "value_head"
# The side files below go with a model wherever it is saved.
LICENCE_FILES = (
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "LICENCE",
    "LICENSE-MODEL",
    "NOTICE",
    "NOTICE.txt",
    "NOTICE.md",
    "USE_POLICY.md",
    "USAGE_POLICY",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
SIDE_FILES = (
    *LICENCE_FILES,
    *PROCESSOR_FILES,
    "chat_template.json",
    "tokenizer.model",
    "spiece.model",
    "tekken.json",
)


class HubFailure(UserError):
    """The hub is down or busy, so it has not said whether it has a file."""


class NoWeights(UserError):
    """A model has a config, but no file of weights."""


def _http_status(error: BaseException) -> int | None:
    """Returns the status of the response behind an error, or None if no server has answered."""
    for cause in (error, error.__cause__):
        response = getattr(cause, "response", None)
        if response is not None:
            return response.status_code
    return None


def known_shapes() -> dict[str, dict[str, Any]]:
    """Returns the configs of well-known models by hub id, with which a plan needs no network."""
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
    """A model or LoRA adapter, in a folder or on the hub.

    An adapter's `base` is the model under it, and any other source is its own `base`. When `planning`, no
    weights are downloaded, and a hub model of known shape needs no network at all.
    """

    def __init__(
        self, name: str, flag: str, trust_remote_code: bool = False, planning: bool = False, revision: str | None = None
    ) -> None:
        self.is_local = Path(name).is_dir()
        self.name = str(Path(name).resolve()) if self.is_local else name
        self.label = f"{flag} {name}"
        self.flag = flag
        self.trust_remote_code = trust_remote_code
        looks_like_a_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
        if not self.is_local and (Path(name).exists() or looks_like_a_path):
            raise UserError(f"{self.label}: there is no such folder.")
        self.planning = planning
        # Once the hub has not answered, only the cache is read, since each further try would wait as long.
        self._is_offline = False
        self.revision = None if self.is_local else revision
        # A run sets this once it has chosen its type, or has taken it from a checkpoint.
        self.run_dtype: torch.dtype | None = None
        self.rope_scalings: list[dict[str, Any]] = []  # that are applied in turn to the stored config
        self.known_shape = known_shapes().get(name) if planning and not self.is_local else None
        self.settings = self.known_shape or self.read_json("config.json")
        self.adapter = None if self.settings else self.read_json("adapter_config.json")
        self.base = self._base_of(self.adapter) if self.adapter else self
        if self.adapter:
            record = self.base.record | self.read_json("dschat.json")
            self.settings = self.base.settings | {RECORD_KEY: record}
            self.rope_scalings += record.get("rope_scalings", [])
        elif not self.settings and self.is_local:
            raise UserError(
                f"{self.label} has no config.json. For a run of rlhf or grpo, name its actor/ or its critic/."
            )
        elif not self.settings:
            raise UserError(
                f"{self.label} is no folder, is not in the cache, and could not be fetched from the hub. "
                f"If it is a hub id, run `hf download {name}` where there is a network, and unset HF_HUB_OFFLINE."
            )

    def _base_of(self, adapter: dict[str, Any]) -> "ModelSource":
        if adapter.get("peft_type") != "LORA" or not adapter.get("base_model_name_or_path"):
            raise UserError(f"{self.label}: adapter_config.json must be LoRA's, and name its base_model_name_or_path.")
        return ModelSource(
            adapter["base_model_name_or_path"],
            flag=f"{self.label}: its base model",
            trust_remote_code=self.trust_remote_code,
            planning=self.planning,
            revision=adapter.get("revision"),
        )

    def file(self, filename: str) -> Path | None:
        """Returns the path of one of the model's files, downloaded if need be, or None if it has no such file."""
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.exists() else None
        if self.known_shape:  # Its plan takes only what is in the cache, such as a tokenizer.
            cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
            return Path(cached) if isinstance(cached, str) else None
        return self._download(filename)

    def _download(self, filename: str) -> Path | None:
        try:
            with watchdog.patient():
                return Path(
                    hf_hub_download(self.name, filename, revision=self.revision, local_files_only=self._is_offline)
                )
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
        except hub_errors.RevisionNotFoundError:
            raise UserError(f"{self.label} has no revision {self.revision} on the hub.") from None
        except (hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError) as error:
            status = _http_status(error)
            self._is_offline = status is None and isinstance(error, hub_errors.LocalEntryNotFoundError)
            is_down = status is not None and (status >= 500 or status == 429)
            if is_down and try_to_load_from_cache(self.name, filename, revision=self.revision) is None:
                raise HubFailure(
                    f"{self.label}: the hub answered HTTP {status} for {filename}. Try again later, or set "
                    "HF_HUB_OFFLINE=1 to use only what is in the cache."
                ) from None
            return None

    @cached_property
    def side_files(self) -> list[Path]:
        """The licence and other files that are saved with the model.

        A run asks for them at its start, so that its save needs no network.
        """
        try:
            files = [self.file(name) for name in SIDE_FILES]
        except HubFailure as failure:
            log.warn(f"Its licence and other side files will not be saved with the model. {failure}")
            return []
        return [file for file in files if file]

    def read_json(self, filename: str) -> dict[str, Any]:
        file = self.file(filename)
        try:
            return json.loads(file.read_bytes()) if file else {}
        except ValueError as error:
            raise UserError(f"{file} is not valid JSON: {error}") from None

    @property
    def record(self) -> dict[str, Any]:
        """What dschat noted about the model when it saved it. It is empty for any other model."""
        return self.settings.get(RECORD_KEY, {})

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        """The model's stop ids and sampling defaults."""
        settings = self.read_json("generation_config.json")
        if not settings and self.adapter:
            return self.base.generation_settings
        return settings or {}

    @property
    def quantization(self) -> str | None:
        """The method by which the weights are stored as codes, if any."""
        settings = self.text_settings.get("quantization_config")
        return settings.get("quant_method", "bitsandbytes") if settings else None  # The oldest folders name none.

    @property
    def text_settings(self) -> dict[str, Any]:
        """The config's settings, filled in from those of an image-text model's text part."""
        inner = self.settings.get("text_config") or {}
        return inner | {name: value for name, value in self.settings.items() if value is not None}

    @property
    def has_custom_code(self) -> bool:
        return "auto_map" in self.settings and self.settings.get("model_type") not in CONFIG_MAPPING

    def code_files(self) -> list[Path]:
        config = self.base.file("config.json") if "auto_map" in self.settings else None
        return sorted(config.parent.glob("*.py")) if config else []

    def scale_rope(self, text: str | None) -> "ModelSource":
        """Applies a value of --rope_scaling, if there is one."""
        if not text:
            return self
        scaling = parse_scaling(text)
        own_kind = rope_of(self.config).get("rope_type")
        own_factor = rope_of(self.config).get("factor", 1)
        if "rope_type" not in scaling and scaling["factor"] < own_factor:
            raise UserError(
                f"--rope_scaling would take positions from {self.label}, which is scaled by {own_factor:g} already. "
                f"A factor counts from the unscaled model, so give one above {own_factor:g}."
            )
        apply_scaling(self.config, scaling, self.label)
        self.rope_scalings.append(scaling)
        if own_kind not in ("default", rope_of(self.config)["rope_type"]):
            log.warn(
                f"--rope_scaling replaces the {own_kind} scaling that the model was trained with. Leave out rope_type "
                "to stretch that one further."
            )
        return self

    @cached_property
    def config(self) -> PreTrainedConfig:
        config = self._stored_config()
        for scaling in self.rope_scalings:
            apply_scaling(config, scaling, self.label)
        return config

    def _stored_config(self) -> PreTrainedConfig:
        if self.base.known_shape:
            return AutoConfig.for_model(**copy.deepcopy(self.base.known_shape))
        if self.has_custom_code and not self.trust_remote_code:
            raise UserError(f"{self.label} comes with its own code. Read it, then pass --trust_remote_code to run it.")
        try:
            return AutoConfig.from_pretrained(
                self.base.name, revision=self.base.revision, trust_remote_code=self.trust_remote_code
            )
        except (ValueError, OSError) as error:
            raise UserError(f"{self.label}: transformers cannot read its config: {brief(error)}") from None

    @cached_property
    def weight_files(self) -> list[Path]:
        names = ADAPTER_FILES if self.adapter else WEIGHT_FILES
        for name in names:
            if found := self.file(name):
                break
        else:
            raise NoWeights(f"{self.label} has no weights ({', '.join(names)}), or they are not in the cache.")
        if found.suffix != ".json":
            return [found]
        weight_map = self.read_json(found.name)["weight_map"]
        shards = {name: self.file(name) for name in sorted(set(weight_map.values()))}
        if missing := [name for name, file in shards.items() if file is None]:
            raise UserError(f"{self.label} lacks the weight files {', '.join(missing)}.")
        return [file for file in shards.values() if file]

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for file in self.weight_files:
            tensors.update(read_tensors(file))
        return tensors

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """The type in which most of the weights are stored. A config often names another."""
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self.tensors().values():
            if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.ndim <= 2:
                sizes[tensor.dtype] += tensor.numel()
        return max(sizes, key=sizes.__getitem__, default=torch.float32)

    @cached_property
    def kind(self) -> Kind:
        """The kind of head, told by the weights' names: DeepSpeed-Chat's reward folders keep a language config."""
        # A plan needs no weights, and a run says that they are missing when it loads them.
        if self.planning and not self.is_local:
            return self._kind_from_config()
        try:
            names = self.tensors().keys()
        except NoWeights:
            return self._kind_from_config()
        if any(name.endswith("v_head.weight") for name in names):
            return "value"
        if "score.weight" in names and self.record.get(HEAD_KEY):
            return "value"
        if "score.weight" in names or "base_model.model.score.weight" in names:
            return "linear_classifier"
        if any(name.startswith(("classifier.", "classification_head.", "sequence_summary.")) for name in names):
            return "classifier"
        return self.base.kind if self.adapter else "language"

    def _kind_from_config(self) -> Kind:
        architectures = "".join(self.settings.get("architectures") or [])
        if "SequenceClassification" not in architectures:
            return "unknown"
        if self.record.get(HEAD_KEY):
            return "value"
        return "classifier" if "bert" in self.config.model_type else "linear_classifier"

    @cached_property
    def digest(self) -> str:
        """A hash of the content alone, so that a copied or touched folder is the same model."""
        digest = xxhash.xxh3_128(self.base.digest.encode() if self.adapter else b"")
        incidental = ("_name_or_path", "transformers_version")
        settings = {name: value for name, value in self.settings.items() if name not in incidental}
        digest.update(json.dumps(settings, sort_keys=True).encode())
        for file in self.weight_files:
            with file.open("rb") as stream:
                while piece := stream.read(2**22):
                    digest.update(piece)
        return digest.hexdigest()

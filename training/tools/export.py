"""Turns a resume checkpoint into model folders, on CPU. The models that the run started from must still exist.

With --as_classifier, it turns a reward model's folder or checkpoint into a transformers sequence classifier.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from dschat.recipes import RECIPES
from dschat.tools.classifier import ClassifierWriter
from dschat.utils.command_line import Parser
from dschat.utils.engine.pieces import stored_name
from dschat.utils.errors import UserError
from dschat.utils.model.files.loading import load_mapped
from dschat.utils.model.files.saving import Fetch, ModelWriter
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import find_tokenizer
from dschat.utils.model.files.weight_files import write_one_file
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.reward_reader import RewardReader
from dschat.utils.runtime.checkpoints import MANIFEST, Checkpoint, newest_whole, stored_flags
from dschat.utils.runtime.output_folder import refuse_input_folders

MOVABLE = (
    "model_name_or_path",
    "actor_model_name_or_path",
    "critic_model_name_or_path",
    "teacher_model_name_or_path",
    "tokenizer_name_or_path",
    "chat_template",
)


def find_checkpoint(folder: Path) -> Checkpoint:
    if not (folder / MANIFEST).exists():
        if newest := newest_whole(folder):
            return newest
        raise UserError(f"{folder} is neither a whole checkpoint nor the --output_dir of a run that has one.")
    if damaged := Checkpoint(folder).damaged_files():
        raise UserError(f"{folder / damaged[0]} is missing or damaged.")
    return Checkpoint(folder)


def _fetching(model: nn.Module, trained: Mapping[str, Tensor]) -> Fetch:
    """Adapters are loaded now, since they may be merged in place. Any other weight is read when it is written."""
    names: dict[Tensor, str] = {
        parameter: stored_name(name, trained) for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    for parameter, name in names.items():
        if is_adapter(name):
            parameter.data = trained[name]
    return lambda _, parameter: trained[names[parameter]] if parameter in names else parameter.data


def export(
    checkpoint: Checkpoint, output_dir: Path, save_format: str, moved: dict[str, str], as_classifier: bool = False,
    trust_remote_code: bool = False,
) -> None:  # fmt: skip
    identity = checkpoint.manifest["identity"]
    config_class, inputs_class = RECIPES[identity["command"]]
    config = config_class.from_args(
        SimpleNamespace(**stored_flags(checkpoint.manifest) | moved), trust_remote_code=trust_remote_code
    )
    inputs, dtype = inputs_class(config), getattr(torch, identity["--dtype"].removeprefix("torch."))
    workload = inputs.workload(config)
    if as_classifier and workload.main.head != "value":
        raise UserError(f"--as_classifier needs a reward model, and {checkpoint.folder} is not from step 2.")
    if (has_chats := checkpoint.manifest.get("has_chats")) is not None:
        workload.main.record.update(inputs.format.record(has_chats))
    refuse_input_folders(output_dir, workload.outputs.values(), [spec.source for spec in workload.models.values()])
    for role, below in workload.outputs.items():
        trained, spec = checkpoint.weights_on_demand(role), workload.models.get(role.removesuffix("_ema"))
        if spec is None:
            write_one_file(trained.items(), output_dir / below / "value_head.safetensors")
            continue
        if spec.source.digest != identity[f"the model in {spec.source.flag}"]:
            raise UserError(
                f"{spec.source.label} is not the model that the run started from. Name it with {spec.source.flag}."
            )
        model = load_mapped(spec, dtype, torch.device("cpu"))
        writer = ClassifierWriter if as_classifier else ModelWriter
        writer(model, inputs.tokenizer, dtype, _fetching(model, trained)).save(output_dir / below, save_format)
        print(f"Saved the {role} of update {checkpoint.manifest['step']} in {output_dir / below}.")


def export_classifier(
    folder: Path, output_dir: Path, save_format: str, tokenizer_name: str | None, trust_remote_code: bool = False
) -> None:
    source = ModelSource(str(folder), "The folder", trust_remote_code)
    if source.kind != "value":
        raise UserError(f"--as_classifier needs a reward model from step 2, and {folder} has no value head.")
    refuse_input_folders(output_dir, [""], [source])
    reader = RewardReader(source, find_tokenizer(source, tokenizer_name))
    record = source.record | {"closing_text": reader.closing_text}
    model = load_mapped(replace(reader.spec, record=record), torch.float32, torch.device("cpu"))
    ClassifierWriter(model, reader.tokenizer, model.model.dtype).save(output_dir, save_format)
    print(f"Saved the classifier in {output_dir}.")


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="dschat export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="A checkpoint, or a run's --output_dir for its newest.")
    parser.add_argument(
        "--output_dir", type=Path, required=True, help="Gets the folders that the run would have saved."
    )
    parser.add_argument("--save_format", choices=("safetensors", "bin"), default="safetensors")
    parser.add_argument("--as_classifier", action="store_true", help="For AutoModelForSequenceClassification.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the models.")
    for name in MOVABLE:
        parser.add_argument(f"--{name}", help="Where it is now, if it has moved.")
    args = parser.parse_args(argv)
    moved = {name: getattr(args, name) for name in MOVABLE if getattr(args, name)}
    if args.as_classifier and any((args.checkpoint / name).exists() for name in ("config.json", "adapter_config.json")):
        export_classifier(
            args.checkpoint, args.output_dir, args.save_format, args.tokenizer_name_or_path, args.trust_remote_code
        )
    else:
        checkpoint = find_checkpoint(args.checkpoint)
        export(checkpoint, args.output_dir, args.save_format, moved, args.as_classifier, args.trust_remote_code)

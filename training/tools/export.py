"""Writes the models of a run, a checkpoint or a model folder, with no records or local paths, ready to upload.

It runs on CPU. A checkpoint needs the models that its run started from.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from dschat.recipes import RECIPES
from dschat.tools import uploads
from dschat.utils.data.format import Format
from dschat.utils.errors import RunError, UserError, brief
from dschat.utils.flags.command_line import Parser
from dschat.utils.flags.resumed import FINISHED, MANIFEST
from dschat.utils.migrations import stored_flags, stored_name
from dschat.utils.model.files.loading import load_mapped
from dschat.utils.model.files.saving import Fetch, ModelWriter
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import find_tokenizer
from dschat.utils.model.files.weight_files import write_one_file
from dschat.utils.model.reward_reader import RewardReader
from dschat.utils.model.rounding import rounded
from dschat.utils.plan.workload import Workload
from dschat.utils.runtime.checkpoints import Checkpoint, list_checkpoints, newest_whole, stored_dtype
from dschat.utils.runtime.output_folder import (
    finished_run,
    holds_a_model,
    model_files,
    models_in_the_way,
    refuse_input_folders,
    set_aside,
)

# The flags that name something which may have moved since the run.
MOVABLE = (
    "model_name_or_path",
    "actor_model_name_or_path",
    "critic_model_name_or_path",
    "teacher_model_name_or_path",
    "tokenizer_name_or_path",
    "chat_template",
)
# Where a run's models can be, below its --output_dir.
MODEL_SUBFOLDERS = ("", "actor", "actor_ema", "critic")
CPU = torch.device("cpu")


def find_checkpoint(folder: Path) -> Checkpoint:
    """The checkpoint that `folder` is, or else the newest whole checkpoint of the run in it."""
    if not (folder / MANIFEST).exists():
        if newest := newest_whole(folder):
            return newest
        raise UserError(f"{folder} holds neither a model nor a whole checkpoint.")
    if damaged := Checkpoint(folder).damaged_files():
        raise UserError(f"{folder / damaged[0]} is missing or damaged.")
    return Checkpoint(folder)


def _fetching(model: nn.Module, trained: Mapping[str, Tensor], dtype: torch.dtype) -> Fetch:
    """A function that gives the writer each weight, which is read from the checkpoint only then.

    The rounding changes only a moving average, which alone is stored in a finer type than the run's.
    """
    trained_names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}

    def fetch(name: str, parameter: Tensor) -> Tensor:
        if name not in trained_names:
            return parameter.data
        return rounded(trained[stored_name(name, trained)], dtype, name)

    return fetch


def _require_starting_models(workload: Workload, identity: Mapping[str, object]) -> None:
    """Each trained model must be built on the very model that the run started from."""
    for spec in workload.models.values():
        source = spec.source
        if spec.tuning and source.digest != identity[f"the model in {source.flag}"]:
            raise UserError(f"{source.label} is not the model that the run started from. Name it with {source.flag}.")


def export(
    checkpoint: Checkpoint,
    output_dir: Path,
    save_format: str,
    moved: dict[str, str],
    as_classifier: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Saves the checkpoint's models as its run would have. `moved` has new values for the flags in MOVABLE."""
    manifest = checkpoint.manifest
    identity = manifest["identity"]
    recipe = RECIPES[identity["command"]]
    flags = stored_flags(manifest) | moved
    config = recipe.flags.from_args(SimpleNamespace(**flags), trust_remote_code=trust_remote_code)
    inputs = recipe.inputs(config)
    workload = inputs.workload(config)
    if as_classifier and workload.main.head != "value":
        raise UserError(f"--as_classifier needs a reward model, and {checkpoint.folder} is not from step 2.")

    has_chats = manifest.get("has_chats")
    if has_chats is not None:
        workload.main.record.update(inputs.format.record(has_chats))
    if usual_scores := manifest.get("usual_scores"):
        workload.main.record["usual_scores"] = usual_scores

    sources = [spec.source for spec in workload.models.values()]
    refuse_input_folders(output_dir, workload.outputs.values(), sources)
    _require_starting_models(workload, identity)
    if as_classifier:
        _require_classifier(workload.main.source)

    _set_aside_earlier_models(output_dir, workload.outputs.values())
    for role, subfolder in workload.outputs.items():
        target = output_dir / subfolder
        trained = checkpoint.weights_on_demand(role)
        spec = workload.models.get(role.removesuffix("_ema"))
        if spec is None:  # The role is a value head on another role's model.
            write_one_file(trained.items(), target / "value_head.safetensors")
            continue
        dtype = stored_dtype(manifest, spec.source.flag)
        model = load_mapped(spec, dtype, CPU)
        fetch = _fetching(model, trained, dtype)
        writer = ModelWriter(model, inputs.tokenizer, dtype, fetch=fetch, as_classifier=as_classifier)
        writer.save(target, save_format)
        uploads.remove_local_paths(target)
        print(f"Saved the {role} of update {manifest['step']} in {target}.")


def _set_aside_earlier_models(output_dir: Path, subfolders: Iterable[str]) -> None:
    """Moves away any models that are in the way of `subfolders`, and the mark that their run has finished."""
    if models := models_in_the_way(output_dir, subfolders):
        set_aside(output_dir, [output_dir / FINISHED, *models])


def _require_classifier(source: ModelSource) -> None:
    if type(source.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UserError(f"transformers has no sequence classifier for the family {source.config.model_type}.")


def export_models(folder: Path, output_dir: Path) -> None:
    """Copies the saved models that `folder` holds."""
    subfolders = [name for name in MODEL_SUBFOLDERS if model_files(folder / name)]
    exported = [(folder / name).resolve() for name in ("", *subfolders)]
    if output_dir.resolve() in exported:
        raise UserError(f"--output_dir {output_dir} is the folder that is to be exported. Choose another.")
    _set_aside_earlier_models(output_dir, subfolders)
    for name in subfolders:
        source = folder / name
        target = output_dir / name
        try:
            uploads.copy_model(source, target)
        except OSError as error:
            raise RunError(f"The model could not be copied to {target}: {brief(error)}") from None
        uploads.remove_local_paths(target)
        print(f"Copied the model in {source} to {target}.")


def export_classifier(
    folder: Path, output_dir: Path, save_format: str, tokenizer_name: str | None, trust_remote_code: bool = False
) -> None:
    """Saves the reward model in `folder` as a sequence classifier of transformers."""
    source = ModelSource(str(folder), "The folder", trust_remote_code)
    if source.kind != "value":
        raise UserError(f"--as_classifier needs a reward model from step 2, and {folder} has no value head.")
    refuse_input_folders(output_dir, [""], [source])
    _require_classifier(source)

    reader = RewardReader(source, find_tokenizer(source, tokenizer_name))
    saved_format = Format.saved(source.record, reader.tokenizer)
    record = source.record | saved_format.record(saved_format.has_chats)
    record["closing_text"] = reader.closing_text
    # A folder says by this entry that its format is known, so the export must not invent it.
    if "prompt_template" not in source.record:
        del record["prompt_template"]

    model = load_mapped(replace(reader.spec, record=record), torch.float32, CPU)
    _set_aside_earlier_models(output_dir, [""])
    writer = ModelWriter(model, reader.tokenizer, model.model.dtype, as_classifier=True)
    writer.save(output_dir, save_format)
    uploads.remove_local_paths(output_dir)
    print(f"Saved the classifier in {output_dir}.")


def _has_only_to_copy(folder: Path, save_format: str) -> bool:
    """Whether `folder` has the models to export already saved in this format.

    A finished run's saved models are its last checkpoint's, and copying them needs no other model.
    """
    if not holds_a_model(folder, MODEL_SUBFOLDERS):
        return False
    is_bin = any((folder / name / "pytorch_model.bin").exists() for name in MODEL_SUBFOLDERS)
    saved_format = "bin" if is_bin else "safetensors"
    if saved_format == save_format:
        return bool(finished_run(folder)) or not list_checkpoints(folder)
    if not list_checkpoints(folder):
        raise UserError(f"{folder} has no checkpoint, so it can only be copied, with --save_format {saved_format}.")
    return False


def _is_model_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()


def _parser() -> Parser:
    parser = Parser(prog="dschat export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="A checkpoint, a model folder, or a run's --output_dir.")
    parser.add_argument(
        "--output_dir", type=Path, required=True, help="Gets the folders that the run would have saved."
    )
    parser.add_argument("--save_format", choices=("safetensors", "bin"), default="safetensors")
    parser.add_argument(
        "--as_classifier",
        action="store_true",
        help="Convert a reward model in DeepSpeed-Chat's layout for transformers.",
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the models.")
    for name in MOVABLE:
        parser.add_argument(f"--{name}", help="Where it is now, if it has moved.")
    return parser


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    if args.as_classifier and _is_model_folder(args.checkpoint):
        export_classifier(
            args.checkpoint,
            args.output_dir,
            save_format=args.save_format,
            tokenizer_name=args.tokenizer_name_or_path,
            trust_remote_code=args.trust_remote_code,
        )
    elif _has_only_to_copy(args.checkpoint, args.save_format):
        export_models(args.checkpoint, args.output_dir)
    else:
        export(
            find_checkpoint(args.checkpoint),
            args.output_dir,
            save_format=args.save_format,
            moved={name: getattr(args, name) for name in MOVABLE if getattr(args, name)},
            as_classifier=args.as_classifier,
            trust_remote_code=args.trust_remote_code,
        )

"""Times dschat beside its peers, on random weights of real shapes, and prints Markdown. See docs/performance.md."""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

sys.path[:1] = [str(Path(__file__).resolve().parents[n]) for n in (2, 1)]

from dschat.entry import configure_allocators

configure_allocators()

import torch
from random_models import read_jsonl, save_rows, spread

from benchmark import peers
from benchmark.counting import count, count_sharing
from benchmark.long_rollouts import count_long_rollouts
from benchmark.sharded import compare_sharded
from benchmark.sharing import compare_sharing
from benchmark.sharing_workloads import SHARING_WORKLOADS
from benchmark.timing import (
    ON_GPU,
    Update,
    against_release,
    cap_memory,
    how_it_ran,
    needs_weight_files,
    ratio,
    run_ours,
    run_release,
    table,
    timed,
)
from benchmark.workloads import WORKLOADS, Files, Workload, device_rates, least_work, prepare
from dschat.step1_supervised_finetuning.main import main as sft
from dschat.step2_reward_model.main import main as reward
from dschat.step3_rlhf_finetuning.main import main as rlhf
from dschat.utils.engine import zero


def ppo_flags(workload: Workload, files: Files) -> str:
    lora = f"--actor_lora_dim {workload.lora_rank} --only_optimize_lora" if workload.lora_rank else ""
    return f"""--actor_model_name_or_path {files.actor} --critic_model_name_or_path {files.reward} --save_rollouts
        --data_path {files.prompts} --eval_data_path {files.prompts} --data_split 0,0,1
        --max_prompt_seq_len {workload.prompt_tokens} --max_answer_seq_len {workload.answer_tokens}
        --per_device_generation_batch_size {workload.batch} --per_device_training_batch_size {workload.batch}
        --gradient_accumulation_steps {workload.accumulation} --actor_learning_rate 1e-6 --actor_lora_learning_rate 1e-6
        {lora}"""


def chosen_workload(name: str, args: argparse.Namespace) -> Workload:
    return WORKLOADS[name].shrunk() if args.tiny else WORKLOADS[name]


def time_ours(workload: Workload, files: Files, folder: Path, args: argparse.Namespace) -> tuple[Update, str]:
    """Its medians, and a sentence on how near the floor they are."""
    rates = device_rates(args.tiny)
    flags = ppo_flags(workload, files)
    if not (ours := timed("dschat", [partial(run_ours, rlhf, folder, flags, args.updates)], workload.sequences)):
        return {}, ""
    rows = read_jsonl(folder / "out/rollouts.jsonl")[-workload.sequences :]
    memory = how_it_ran(folder)
    if args.compile:
        run = partial(run_ours, rlhf, folder, f"{flags} --compile_layers", args.updates)
        timed("dschat --compile_layers", [run], workload.sequences)
    lengths = [
        (len(row["prompt"].split()), min(len(row["answer"].split()) + 1, workload.answer_tokens)) for row in rows
    ]
    least = least_work(workload, lengths)
    read = least.decoding_bytes
    floor = least.flops() / rates[0] + read / rates[1]
    decoding = ours["rollout_s"] - least.flops("prefill") / rates[0]
    return ours, (
        f"At this device's {rates[0] / 1e12:.3g} TFLOP/s and {rates[1] / 1e9:.4g} GB/s, the floor is {floor:.2f} s, or "
        f"{floor / ours['update_s']:.0%} of dschat's time. Decoding, with fusing and capture counted in, reads at "
        f"{read / decoding / rates[1]:.0%} of the bandwidth. {memory}"
    )


def time_peers(workload: Workload, files: Files, ours: Update, args: argparse.Namespace) -> str:
    sequences = workload.sequences
    common = (workload, files, args.peer_updates)
    batches = [sequences // parts for parts in (1, 2, 4, 8)]
    ratios = []
    if not workload.stop_chance:  # one batch of uneven answers does not scale to an update
        theirs = timed("Plain loop (scaled)", [partial(peers.plain_loop, *common)], sequences)
        ratios.append(ratio("the plain loop", theirs, ours))
        for label, peer in (("generate", peers.generate), ("HybridEngineRollout", peers.hybrid_engine_rollout)):
            attempts = (partial(peer, *common, batch=size) for size in batches)
            theirs = timed(f"{label} (rollout alone, scaled)", attempts, sequences)
            ratios.append(ratio(f"{label} in rollouts", theirs, ours, "rollout_s"))
    sizes = [(batches[0], 2), (batches[0], 1), (batches[1], 1), (batches[2], 1), (batches[3], 1)]
    attempts = (
        partial(peers.trl_ppo, *common, rollout_batch=rows, train_batch=workload.batch * n) for rows, n in sizes
    )
    ratios.append(ratio("TRL", timed("TRL", attempts, sequences), ours))
    return f"dschat is {', '.join(ratios)}."


def compare_ppo(name: str, folder: Path, args: argparse.Namespace) -> bool:
    """Whether dschat was measured. Its medians stay in `folder`, for peers that are timed in another process."""
    workload = chosen_workload(name, args)
    medians = folder / f"{name}.json"
    lines = []
    files = prepare(workload, folder, needs_weight_files(args))
    table(f"Workload {name}: {workload}")
    if "dschat" in args.contenders:
        ours, line = time_ours(workload, files, folder, args)
        medians.write_text(json.dumps(ours))
        lines.append(line)
    ours = json.loads(medians.read_text()) if medians.exists() else {}
    if args.release:
        run = partial(run_release, args.release, rlhf, folder, ppo_flags(workload, files), args.updates)
        lines.append(against_release(timed("The release", [run], workload.sequences), ours))
    if "peers" in args.contenders:
        lines.append(time_peers(workload, files, ours, args))
    print("", *lines, sep="\n")
    return bool(ours) or "dschat" not in args.contenders


def compare_supervised(folder: Path, args: argparse.Namespace) -> bool:
    workload = chosen_workload("L" if ON_GPU else "cpu", args)
    is_measured = True
    if args.tiny:
        batch = 4
        longest = 40
    else:
        batch = 16 if ON_GPU else 8
        longest = 1024 if ON_GPU else 128
    files = prepare(workload, folder)
    lengths = spread(batch, longest // 10, longest - 1)
    rows = save_rows(folder / "pairs.jsonl", lengths, with_answers=True)
    held_out = save_rows(folder / "held_out.jsonl", [4], with_answers=True)
    table(f"Steps 1 and 2, on {batch} rows of {min(lengths)} to {max(lengths)} tokens")
    lines = []
    for command, main, model, split in (("sft", sft, files.actor, "1,0,0"), ("reward", reward, files.reward, "0,1,0")):
        flags = (
            f"--model_name_or_path {model} --data_path {rows} --eval_data_path {held_out} "
            f"--data_split {split} --dropout 0"
        )
        if command == "sft":
            flags += " --loss_on all"
        flags += f" --max_seq_len {longest} --per_device_train_batch_size {batch} --learning_rate 1e-6"
        packed = timed(f"dschat {command}", [partial(run_ours, main, folder, flags, args.updates)], batch)
        padded = timed(
            f"Padded {command}", [partial(peers.padded_training, files, command, rows, longest, args.updates)], batch
        )
        lines.append(ratio(f"padded {command}", padded, packed))
        if not packed:
            is_measured = False
    print(f"\ndschat is {' and '.join(lines)}.")
    return is_measured


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["P", "L", "M", "G", "D", "steps", "shards"] if ON_GPU else ["cpu", "g", "d", "g-flat", "steps", "shards"]
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*WORKLOADS, *SHARING_WORKLOADS, "steps", "shards", "counts", "long"],
        default=default,
    )
    parser.add_argument("--updates", type=int, default=3, help="Timed updates of dschat, after one of warm-up.")
    parser.add_argument("--peer_updates", type=int, default=1 if ON_GPU else 2)
    parser.add_argument("--compile", action="store_true", help="Also time dschat with --compile_layers.")
    parser.add_argument("--contenders", nargs="+", choices=["dschat", "peers"], default=["dschat", "peers"])
    parser.add_argument("--release", type=Path, help="Also time the dschat of this other checkout.")
    parser.add_argument("--folder", type=Path, help="Keep the random models here, for a later call to use.")
    parser.add_argument("--tiny", action="store_true", help="A rehearsal at tiny sizes, whose times mean nothing.")
    args = parser.parse_args(argv)
    if "counts" in args.only:
        for name in "PLGD":
            counts = count(WORKLOADS[name]) if name in WORKLOADS else count_sharing(SHARING_WORKLOADS[name])
            print(f"\nWorkload {name}", *(f"  {what}: {value}" for what, value in counts.items()), sep="\n")
        args.only.remove("counts")
    if "long" in args.only:
        for line in count_long_rollouts():
            print(line, flush=True)
        args.only.remove("long")
    if not args.only:
        return 0
    cap_memory()
    with redirect_stdout(sys.stderr):
        zero.library()  # it logs on import
    device = torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads"
    print(f"{device}, torch {torch.__version__}")
    failures = 0
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            folder = args.folder or Path(scratch)
            compare = compare_ppo if name in WORKLOADS else compare_sharing
            others = {"steps": compare_supervised, "shards": compare_sharded}
            is_measured = others.get(name, partial(compare, name))(folder, args)
            if not is_measured:
                failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main())

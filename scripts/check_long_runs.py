"""Checks too slow for the test suite, on CPU with random weights: python scripts/check_long_runs.py [CHECK ...]"""

import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, redirect_stdout
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import psutil
from random_models import config_of, read_jsonl, save_actor, save_reward_model, save_rows, spread

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 512}
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }} : {{ m.content }} {{ eos_token }} {% endfor %}"
CHAT_TEMPLATE += "{% if add_generation_prompt %}assistant : {% endif %}"
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]


def ppo(folder: Path, output: str, flags: str, launcher: list[str] | None = None) -> "subprocess.Popen[bytes]":
    config = config_of("gpt_neox", **TINY)
    rows = save_rows(folder / "rows.jsonl", spread(512, 4, 16))
    common = f"""--actor_model_name_or_path {save_actor(folder / "actor", config)} --data_path {rows} --data_split 0,0,1
        --max_prompt_seq_len 16 --max_answer_seq_len 8 --actor_learning_rate 1e-3 --lr_scheduler_type constant
        --output_dir {folder / output} --data_output_path {folder / "cache"}"""
    if "--reward_function" not in flags:
        common += f" --critic_model_name_or_path {save_reward_model(folder / 'reward', config)}"
    command = [
        sys.executable,
        *(launcher or []),
        str(ROOT / "training/step3_rlhf_finetuning/main.py"),
        *f"{common} {flags}".split(),
    ]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def metrics(folder: Path, name: str) -> list[Any]:
    return [row[name] for row in read_jsonl(folder / "metrics.jsonl")]


def kills(folder: Path) -> None:
    """20 SIGKILLs, every other one aimed at a save; then the same weights as an unbroken run."""
    flags = "--enable_ema --save_steps 1 --resume"
    draw = random.Random(0)
    in_saves = 0

    def saved() -> int:
        return max(
            (int(path.name[5:]) for path in folder.glob("killed/checkpoints/step-*") if not path.suffix), default=0
        )

    for kill in range(20):
        before = saved()
        process = ppo(folder, "killed", f"{flags} --max_steps 100000")
        while saved() == before or (kill % 2 and not list(folder.glob("killed/checkpoints/*.partial"))):
            assert process.poll() is None, "the run did not resume"
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 0.02 if kill % 2 else 0.5))
        process.kill()
        process.wait()
        if any(path.suffix for path in folder.glob("killed/checkpoints/*")):
            in_saves += 1
    steps = saved() + 1
    assert all(ppo(folder, name, f"{flags} --max_steps {steps}").wait() == 0 for name in ("killed", "unbroken"))
    for role in ("actor", "critic", "actor_ema"):
        assert len({(folder / name / role / "model.safetensors").read_bytes() for name in ("killed", "unbroken")}) == 1
    assert metrics(folder / "killed", "reward") == metrics(folder / "unbroken", "reward")
    print(f"After 20 kills, {in_saves} of them during a save, {steps} updates equal an unbroken run bit for bit.")


def save_time(folder: Path) -> None:
    """Checkpoints of distilgpt2's shape, by turns with and without their checksums."""
    from dschat.step1_supervised_finetuning.main import main
    from dschat.utils.runtime import checkpoints

    save = checkpoints.save_checkpoint
    seconds = {True: list[float](), False: list[float]()}

    def timed(*arguments: Any) -> Path:
        checks = arguments[1]["step"] % 4 < 2  # two by two, since a disk is often slow on every other save
        with nullcontext() if checks else patch.object(checkpoints, "file_digest", lambda file: ""):
            started = time.perf_counter()
            saved = save(*arguments)
        seconds[checks].append(time.perf_counter() - started)
        return saved

    rows = save_rows(folder / "rows.jsonl", [8] * 40, with_answers=True)
    flags = f"""--model_name_or_path {save_actor(folder / "model", config_of("distilbert/distilgpt2"))} --save_steps 1
        --data_path {rows} --data_split 1,0,0 --per_device_train_batch_size 1 --max_steps 22 --max_seq_len 16
        --output_dir {folder / "out"} --data_output_path {folder / "cache"}"""
    with patch.object(checkpoints, "save_checkpoint", timed), redirect_stdout(sys.stderr):
        main(flags.split())
    size = sum(file.stat().st_size for file in folder.glob("out/checkpoints/step-22/**/*.*"))
    checked, plain = (median(seconds[checks][1:]) for checks in (True, False))
    added = checked / plain - 1
    print(f"Saving {size / 1e6:,.0f} MB: {checked:.2f} s, and {plain:.2f} s with no checksums ({added:+.0%}).")


def flat_ram(folder: Path) -> None:
    flags = (
        "--max_steps 200 --save_steps 18 --enable_ema --actor_zero_stage 2 "
        "--critic_zero_stage 2 --offload --actor_lora_dim 4"
    )
    assert ppo(folder, "out", flags, TWO_RANKS).wait() == 0
    early, late = metrics(folder / "out", "host_rss_gib")[19::180]
    print(f"Two ranks, ten saves: {early:.3f} GiB at update 20, {late:.3f} at update 200 ({late / early - 1:+.1%}).")
    assert late < 1.02 * early


def many_rollouts(folder: Path) -> None:
    """1,024 rollouts in each update, four to a prompt, scored by a function; and a tenth of that, for the time."""
    (folder / "f.py").write_text("def reward(answers): return [answer.count('1') for answer in answers]")
    for prompts in (13, 128):
        flags = (
            f"--reward_function {folder}/f.py:reward --advantage_estimator grpo --samples_per_prompt 4 --max_steps 40"
        )
        flags += (
            f" --per_device_generation_batch_size {prompts} --per_device_training_batch_size "
            f"{4 * prompts} --actor_zero_stage 1"
        )
        assert ppo(folder, "out", flags, TWO_RANKS).wait() == 0
        sizes = metrics(folder / "out", "host_rss_gib")
        seconds = sorted(metrics(folder / "out", "update_s"))[20]
        print(
            f"{8 * prompts} rollouts: {seconds:.2f} s an update; {sizes[19]:.3f} GiB a rank at "
            f"update 20, {sizes[-1]:.3f} at 40."
        )
        assert sizes[-1] < 1.02 * sizes[19]


def load_on_rank(model: str) -> None:
    import threading

    from dschat.utils.chunks import Chunks
    from dschat.utils.configs import ComputeConfig
    from dschat.utils.engine import zero
    from dschat.utils.engine.building import Builder
    from dschat.utils.model.files.source import ModelSource
    from dschat.utils.model.spec import ModelSpec, Tuning

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], private())
            time.sleep(0.002)

    zero.join_job(600)
    peak = [start := private()]
    threading.Thread(target=watch, daemon=True).start()
    spec = ModelSpec(
        "actor", ModelSource(model, ""), "language", tuning=Tuning("", lora_dim=8, only_lora=True), zero_stage=3
    )
    Builder(ComputeConfig(), Chunks()).trained(spec)
    size = Path(model, "model.safetensors").stat().st_size
    print(
        f"Loading {size / 1e6:.0f} MB on two ZeRO-3 ranks peaks "
        f"{(peak[0] - start) / 1e6:.0f} MB above this rank's start.",
        file=sys.stderr,
    )
    assert peak[0] - start < size


def load_peak(folder: Path) -> None:
    """Not counting the mapped file."""
    model = save_actor(folder / "large", config_of("gpt_bigcode", n_embd=1024, n_layer=24, n_head=8, vocab_size=8192))
    subprocess.run([sys.executable, *TWO_RANKS, __file__, "--load", model], check=True, stdout=subprocess.DEVNULL)


def prepare_rows(file: str, model: str) -> None:
    from transformers import AutoTokenizer

    from dschat.utils.data.format import Format
    from dschat.utils.data.purposes import ASSISTANT_TURNS, WHOLE_TEXTS
    from dschat.utils.data.rows import Data
    from dschat.utils.data.tokenizing import RowEncoder
    from dschat.utils.flags.shared import DataFlags
    from dschat.utils.plan.machine import GIB, peak_host_bytes

    tokenizer = AutoTokenizer.from_pretrained(model)
    purpose = ASSISTANT_TURNS if "chats" in file else WHOLE_TEXTS
    gc.freeze()  # as a run has done by now
    tokenizer.chat_template = CHAT_TEMPLATE
    start = time.perf_counter()
    flags = DataFlags(data_path=(file,), data_output_path=f"{file}.cache")
    Data(flags, RowEncoder(tokenizer, purpose, 512), Format(tokenizer).with_flags(flags)).rows(512)
    print(
        f"{Path(file).stem}: {time.perf_counter() - start:.1f} s, peak {peak_host_bytes() / GIB:.2f} GiB.",
        file=sys.stderr,
    )


def data_scaling(folder: Path) -> None:
    model = save_actor(folder / "actor", config_of("gpt_neox", **TINY))
    files = [
        save_rows(folder / f"{rows} rows of {words} words.jsonl", spread(rows, words // 3, words * 5 // 3), True)
        for rows, words in ((20_000, 60), (200_000, 60), (500, 3_000), (500, 30_000))
    ]
    texts = read_jsonl(Path(files[0]))
    for turns in (10, 100):
        with (file := folder / f"1000 chats of {turns} turns.jsonl").open("w") as stream:
            for start in range(1000):
                said = [text for row in texts[start : start + turns] for text in (row["prompt"], row["chosen"])]
                roles = cycle(["user", "assistant"])
                chat = [{"role": next(roles), "content": text} for text in said]
                print(json.dumps({"messages": chat}), file=stream)
        files.append(str(file))
    for name in files:
        subprocess.run([sys.executable, __file__, "--prepare", name, model], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (kills, save_time, flat_ram, many_rollouts, load_peak, data_scaling)}
    if worker := {"--load": load_on_rank, "--prepare": prepare_rows}.get("".join(sys.argv[1:2])):
        worker(*sys.argv[2:])
    else:
        for name in sys.argv[1:] or checks:
            with tempfile.TemporaryDirectory() as scratch:
                checks[name](Path(scratch))

"""Teaches distilgpt2 to write positive text, judged by a sentiment classifier, through step 3's own code."""

import itertools
import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.step3_rlhf_finetuning.main import run_updates, set_up
from dschat.tools.report import write_report
from dschat.utils import log
from dschat.utils.job import ranks
from dschat.utils.rl.samples import Experience
from dschat.utils.runtime.run import Run, started

FLAGS = """
    --actor_model_name_or_path distilbert/distilgpt2
    --critic_model_name_or_path distilbert/distilbert-base-uncased-finetuned-sst-2-english
    --output_dir output/demo --max_prompt_seq_len 16 --max_answer_seq_len 16 --missing_eos_penalty 0
    --per_device_generation_batch_size 16 --per_device_training_batch_size 16 --max_steps 24 --eval_prompts 64
    --actor_lora_dim 16 --lora_alpha 16 --actor_lora_learning_rate 2e-3
    --lr_scheduler_type constant --num_warmup_steps 0 --whiten_advantages --kl_ctl 0.3
    --clip_reward_value 10 --save_rollouts
"""
OPENINGS = (
    "The {} was",
    "I thought the {} was",
    "Honestly, this {}",
    "We tried the new {} and",
    "My first {} here",
    "After the {}, I",
    "That {} is",
    "They said the {}",
)
TRAINING_TOPICS = "movie book hotel meal concert game album show trip class phone cafe play course garden car"
HELD_OUT_TOPICS = (
    "film novel restaurant dinner festival museum song series holiday lecture laptop bar opera job park bike"
)


def _write_prompts(file: Path, topics: str) -> str:
    rows = ({"prompt": opening.format(topic)} for topic, opening in itertools.product(topics.split(), OPENINGS))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def _positive(sample: Experience) -> float:
    return 1 / (1 + math.exp(-sample.score))


def main(argv: Sequence[str]) -> None:
    """Any of step 3's flags may follow, and replace the demo's."""
    flags = [*FLAGS.split(), *argv]
    with tempfile.TemporaryDirectory() as folder:
        data = ["--data_path", _write_prompts(Path(folder, "train.jsonl"), TRAINING_TOPICS)]
        data += ["--eval_data_path", _write_prompts(Path(folder, "held_out.jsonl"), HELD_OUT_TOPICS)]
        config = RLHFConfig.parse([*data, *flags])
        with started(config) as run:
            setup = set_up(run, config)
            before = setup.job.answer_held_out(setup.models, setup.score)
            run_updates(setup, config)
            after = setup.job.answer_held_out(setup.models, setup.score)
            _show(run, before, after)


def _show(run: Run, before: Sequence[Experience], after: Sequence[Experience]) -> None:
    log.say("\nOn prompts that it did not train on, with the probability of 'positive':")
    for pair in list(zip(before, after, strict=True))[::11]:
        for when, sample in zip(("before", "after"), pair, strict=True):
            log.say(f"  {when:>6} {_positive(sample):.2f}  {sample.prompt_text + sample.answer_text!r}")
    log.say(
        f"Mean probability of positive over {len(after)} prompts: before {fmean(map(_positive, before)):.3f}, "
        f"after {fmean(map(_positive, after)):.3f}. KL per sequence: {fmean(sample.kl for sample in after):.2f}."
    )
    if run.folder and ranks.rank() == 0:
        write_report([run.folder], run.folder / "report.html")
        log.say(f"Report: {run.folder / 'report.html'}")

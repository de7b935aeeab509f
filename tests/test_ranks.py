"""Two real ranks over gloo, against one rank with the same global batch."""

import json
import re
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import ExitStack
from types import SimpleNamespace

import agent_world
import conventions
import judges
import models
import own_loops
import pytest
import rank_worker
import tiny
import tool_world
import torch
from two_ranks import TwoRanks

from dschat.utils.model.fusing import fused
from dschat.utils.model.lora import lora_layers

pytestmark = pytest.mark.xdist_group("ranks")  # so that one pair of ranks serves them all
MAIN = "training/step3_rlhf_finetuning/main.py"
SETTINGS = {  # the stage, the LoRA rank and other flags
    **{f"zero{stage}-{rank}": (stage, rank, {}) for stage in range(4) for rank in (0, 4)},
    "offload2": (2, 0, {"offload": True}),
    "offload3": (3, 4, {"offload": True, "recompute_layers": 2, "offload_inputs": True, "tile_tokens": 9}),
}
# Every setting is here. So is every stage, and offload, both in step 3's loop and in the one that the others share.
SETTINGS_BY_COMMAND = {
    "sft": ["zero0-0", "zero2-4", "zero3-0", "offload3"],
    "reward": ["zero1-4", "zero3-0", "offload2"],
    "rlhf": ["zero0-4", "zero1-0", "zero2-0", "zero3-0", "zero3-4", "offload3"],
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    ranks = TwoRanks(tmp_path_factory.mktemp("pair"))
    yield ranks
    assert not any(ranks.close())


@pytest.fixture(scope="module")
def on_two(tmp_path_factory, pair):
    """Runs a command on two ranks, unless a test has asked for the same before. Gives its folder, log and gathers."""
    runs = {}

    def run(command, flags, *twists):
        if (key := repr((command, flags, twists))) not in runs:
            folder = flags.get("output_dir") or tmp_path_factory.mktemp("two")
            runs[key] = SimpleNamespace(folder=folder, **pair.run(command, flags | {"output_dir": folder}, *twists))
        return runs[key]

    return run


@pytest.fixture(scope="module")
def on_one(tmp_path_factory):
    """The same for this process, which gives the folder. Many settings are compared with one run."""
    folders = {}

    def run(command, flags, *twists):
        if (key := repr((command, flags, twists))) not in folders:
            folder = tmp_path_factory.mktemp("one")
            with ExitStack() as stack:
                for twist in twists:
                    stack.enter_context(getattr(rank_worker, twist)())
                tiny.run(command, **flags, output_dir=folder)
            folders[key] = folder
        return folders[key]

    return run


@pytest.fixture(scope="module")
def flags_for(store, supervised, rlhf, favour_eos):
    """Tied embeddings, no dropout, and rows that leave one rank with nothing in the last update."""
    start = tiny.language_model(store / "tied", "llama", tie_word_embeddings=True)
    one_layer = {
        "actor_model_name_or_path": tiny.language_model(store / "short", edit=favour_eos, num_hidden_layers=1),
        "critic_model_name_or_path": tiny.reward_model(store / "short reward", "gpt2", num_hidden_layers=1),
    }
    data = {
        "eval_data_path": tiny.write_jsonl(store / "few.jsonl", tiny.pairs(3)),
        "data_path": tiny.write_jsonl(store / "uneven.jsonl", tiny.pairs(17)),
        "max_steps": None,
        "micro_batch_tokens": 50,
    }

    def flags(command, stage, rank, ranks):
        if command != "rlhf":
            own = {
                "model_name_or_path": start,
                "zero_stage": stage,
                "lora_dim": rank,
                "per_device_train_batch_size": 8 // ranks,
            }
            return supervised | data | own | {"data_split": "1,0,0" if command == "sft" else "0,1,0"}
        own = {
            f"{role}_{name}": value
            for role in ("actor", "critic")
            for name, value in (("zero_stage", stage), ("lora_dim", rank))
        }
        return (
            rlhf
            | one_layer
            | data
            | own
            | {f"per_device_{kind}_batch_size": 8 // ranks for kind in ("generation", "training")}
        )

    return flags


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    """A folder with reward functions in f.py, and with numbered rows for one of them."""
    folder = tmp_path_factory.mktemp("functions")
    (folder / "f.py").write_text(
        "import os\ncalls = []\ndef length(answers): return [len(a) for a in answers]\n"
        "def one_row(answers, n): return [sum(map(ord, a)) * (own == 1) for a, own in zip(answers, n)]\n"
        "def infinite_once(answers):\n    calls.append(1)\n    return [float('inf') if len(calls) == 2 and "
        "os.environ['RANK'] == '1' else 0] * len(answers)\n"
    )
    tiny.write_jsonl(folder / "numbered.jsonl", [row | {"n": n} for n, row in enumerate(tiny.pairs(17))])
    return folder


TODAYS = {
    "qwen3_5": {},
    "gemma4_text+shared_kv": {},
    "gpt_oss": {},
    "qwen3_moe": {"lora_dim": 4, "lora_module_name": "layers.,experts,mlp.gate.", "only_optimize_lora": True},
}


@pytest.mark.parametrize("name", TODAYS)
def test_todays_families_learn_the_same_sharded_recomputed_and_in_tiles_as_on_one_rank(
    tmp_path, on_one, on_two, flags_for, name
):
    own = TODAYS[name] | {"model_name_or_path": tiny.shaped_model(tmp_path, name), "max_steps": 2}
    two = on_two(
        "dpo", flags_for("dpo", 3, 0, 2) | own | {"recompute_layers": 3, "offload_inputs": True, "tile_tokens": 9}
    ).folder
    one = on_one("dpo", flags_for("dpo", 0, 0, 1) | own | {"recompute_layers": 0})
    assert tiny.metrics(two, "grad_norm") == pytest.approx(tiny.metrics(one, "grad_norm"), rel=2e-3)
    tiny.assert_same_training(one, two, tmp_path)


def episodes(folder, ranks):
    """On the shards, beside a teacher, and with held-out prompts that the ranks cannot share evenly."""
    folder.mkdir()
    flags, _ = tool_world.make(folder, [tool_world.call("look")], ["look"], edit=tool_world.favour(0, 10))
    flags |= {
        "environment": f"{folder}/t.py:Counter",
        "reward_function": f"{folder}/t.py:looks",
        "max_answer_seq_len": 20,
    }
    flags |= {"teacher_model_name_or_path": flags["actor_model_name_or_path"], "eval_prompts": 3, "eval_samples": 2}
    flags |= {"per_device_generation_batch_size": 2 // ranks, "eval_steps": 2}
    flags |= {"actor_zero_stage": 3, "gather_actor": "no"} if ranks > 1 else {}
    return flags


GROUPS = {"advantage_estimator": "grpo", "samples_per_prompt": 2, "gradient_accumulation_steps": 2}


def variants(folder):
    function = {"critic_model_name_or_path": None, "reward_function": f"{folder}/f.py:length"}
    flat = {"reward_function": f"{folder}/f.py:one_row", "data_path": f"{folder}/numbered.jsonl", "kl_ctl": 0}
    return {
        "dpo": ("dpo", {"only_optimize_lora": True}),
        "rounds": (
            "rlhf",
            {"generation_batches": 3, "ppo_epochs": 2, "whiten_advantages": True, "only_optimize_lora": True},
        ),
        "offloaded-frozen": (
            "rlhf",
            {"offload_reference_model": True, "offload_reward_model": True, "critic_zero_stage": 1},
        ),
        "value-head": ("rlhf", function),
        "rloo": ("rlhf", function | {"advantage_estimator": "rloo", "samples_per_prompt": 3}),
        "whole groups": ("rlhf", function | GROUPS | {"micro_batch_tokens": 100}),
        "flat": ("rlhf", function | GROUPS | flat),
    }


MOVING = {"sft": {"max_steps": 5}, "rlhf": {"max_steps": 5, "ppo_epochs": 3, "enable_ema": True}}
MOVED = {  # the command, its LoRA rank, the ranks and stage that save, and those that resume
    "3-to-0": ("rlhf", 0, (2, 3), (1, 0)),
    "0-to-3": ("rlhf", 4, (1, 0), (2, 3)),
    "2-to-3": ("sft", 0, (2, 2), (1, 3)),
    "3-to-1": ("sft", 4, (1, 3), (2, 1)),
    "0-to-2": ("sft", 0, (2, 0), (1, 2)),
}
RESUMED = {
    "zero0": (0, {"dtype": "bf16", "critic_model_name_or_path": None, "reward_function": "{}/f.py:length"}),
    "zero1": (1, {"dtype": "bf16", "grad_accum_dtype": "fp32"}),
    "zero2": (2, {"offload": True, "advantage_estimator": "grpo", "samples_per_prompt": 2}),
    "zero3": (3, {"dtype": "bf16"}),
}


@pytest.fixture(scope="module")
def assert_like_one_rank(on_one):
    def check(two, command, flags):
        prefixes = ("actor_", "critic_") if command == "rlhf" else ("",)
        frozen = {prefix + name: 0 for prefix in prefixes for name in ("learning_rate", "lora_learning_rate")}
        one, start = on_one(command, flags), on_one(command, flags | frozen | {"max_steps": 1})
        for below in ["actor", "critic"][: 1 + bool(flags["critic_model_name_or_path"])] if command == "rlhf" else [""]:
            tiny.assert_same_training(one / below, two / below, start / below)
        if flags.get("enable_ema"):
            tiny.assert_same_training(one / "actor_ema", two / "actor_ema", start / "actor")
        name = "reward" if command == "rlhf" else "loss"
        assert tiny.metrics(two, name) == pytest.approx(tiny.metrics(one, name), abs=1e-3)
        assert tiny.metrics(two, "grad_norm") == pytest.approx(tiny.metrics(one, "grad_norm"), rel=2e-3)

    return check


@pytest.mark.parametrize(
    ("command", "setting"), [(command, name) for command, names in SETTINGS_BY_COMMAND.items() for name in names]
)
def test_two_ranks_train_like_one(assert_like_one_rank, on_two, flags_for, command, setting):
    stage, rank, extra = SETTINGS[setting]
    two = on_two(command, flags_for(command, stage, rank, 2) | extra).folder
    assert_like_one_rank(two, command, flags_for(command, 0, rank, 1))


@pytest.mark.parametrize("name", variants(""))
def test_sharded_variants_train_like_one_rank(assert_like_one_rank, on_two, flags_for, functions, name):
    command, extra = variants(functions)[name]
    two = on_two(command, flags_for(command, 3, 4, 2) | extra).folder
    assert_like_one_rank(two, command, flags_for(command, 0, 4, 1) | extra)
    if name == "flat":  # first one rank has only flat groups, and then both have
        assert tiny.metrics(two, "flat_groups") == [7 / 8, 1, 1]


def test_reward_functions_in_each_convention_score_alike_on_two_ranks(tmp_path, on_two):
    flags = conventions.flags(tmp_path) | {"per_device_generation_batch_size": 2}
    conventions.assert_scored_as_by_hand(on_two("grpo", flags).folder)


def test_episodes_and_their_evaluation_are_those_of_one_rank(tmp_path, on_one, on_two):
    alone, shared = episodes(tmp_path / "one", ranks=1), episodes(tmp_path / "two", ranks=2)
    for command, file in (("grpo", "rollouts.jsonl"), ("grpo", "eval_answers.jsonl"), ("eval", "answers.jsonl")):
        one, two = on_one(command, alone), on_two(command, shared).folder
        first, second = tiny.read_jsonl(one / file), tiny.read_jsonl(two / file)
        first_kl, second_kl = ([row.pop("teacher_kl", 0) for row in rows] for rows in (first, second))
        assert first == second != [] and first_kl == pytest.approx(second_kl, abs=1e-3)
    one, two = on_one("grpo", alone), on_two("grpo", shared).folder
    tiny.assert_same_training(one / "actor", two / "actor", tmp_path / "one/model")


def test_kto_and_its_evaluation_depend_on_neither_ranks_nor_chunks(tmp_path, supervised, on_one, on_two):
    rows = [
        {"prompt": row["prompt"], "answer": row["chosen"], "thumbs": n % 4 == 0} for n, row in enumerate(tiny.pairs(32))
    ]
    flags = supervised | dict.fromkeys(("data_path", "eval_data_path"), tiny.write_jsonl(tmp_path / "d.jsonl", rows))
    flags |= {"preference_loss": "kto", "sft_weight": 2, "data_split": None, "max_steps": 4, "save_rollouts": True}
    one = on_one("dpo", flags)
    two = on_two("dpo", flags | {"per_device_train_batch_size": 4, "micro_batch_tokens": 20, "zero_stage": 3}).folder
    tiny.assert_same_training(one, two, flags["model_name_or_path"])
    assert (
        tiny.metrics(two, "kl") == pytest.approx(tiny.metrics(one, "kl"), abs=1e-3) and tiny.metrics(one, "kl")[-1] > 0
    )
    assert tiny.metrics(two)[-1]["eval_loss"] == pytest.approx(tiny.metrics(one)[-1]["eval_loss"], abs=1e-4)
    first, second = (json.loads((folder / "run.json").read_bytes()) for folder in (one, two))
    assert first["early_answers"] == second["early_answers"] != []


def test_sampled_rows_and_a_local_judges_scores_are_those_of_one_rank(tmp_path, common, actor, on_one, on_two):
    flags = {"actor_model_name_or_path": actor, "data_path": common["eval_data_path"], "dtype": "fp32", "keep": "all"}
    flags |= {"judge_model": judges.local_judge(tmp_path), "samples_per_prompt": 2, "max_answer_seq_len": 6}
    one, two = on_one("sample", flags), on_two("sample", flags).folder
    rows = tiny.read_jsonl(one / "rows.jsonl")
    assert rows == tiny.read_jsonl(two / "rows.jsonl") and len({row["score"] for row in rows}) > 1


@pytest.mark.parametrize("placed", [{}, {"actor_zero_stage": 3}, {"gather_actor": "no"}], ids=str)
def test_an_agents_episodes_are_those_of_one_rank(store, on_one, on_two, placed):
    flags = agent_world.make(store / "agents") | {"per_device_generation_batch_size": 2, "actor_learning_rate": 1e-4}
    flags["agent"] = flags["agent"].replace(":tree", ":tree_that_may_fail")
    one = on_one("grpo", flags)
    two = on_two("grpo", flags | placed | {"per_device_generation_batch_size": 1}).folder
    assert agent_world.episodes(one) == agent_world.episodes(two) and 0 < tiny.metrics(two)[0]["unscored_share"] < 1
    tiny.assert_same_training(one / "actor", two / "actor", flags["actor_model_name_or_path"])


def test_zero3_on_one_rank_unfuses_its_own_shard_exactly(assert_like_one_rank, on_two, flags_for):
    assert_like_one_rank(on_two("rlhf", flags_for("rlhf", 0, 4, 2)).folder, "rlhf", flags_for("rlhf", 3, 4, 1))


def test_gathers_do_not_grow_with_the_answer(on_two, flags_for):
    flags = flags_for("rlhf", 3, 4, 2) | {"eos_token": "~", "micro_batch_tokens": 9999, "max_steps": 1}
    short, long = (on_two("rlhf", flags | {"max_answer_seq_len": length}) for length in (8, 64))
    assert tiny.metrics(long.folder, "answer_len")[0] > 40
    assert short.gathers == long.gathers > 0


GREEDY = {"greedy": True, "save_rollouts": True, "rollout_batch_size": 3, "max_steps": 2}


def answers(run):
    return [row["answer"] for row in tiny.read_jsonl(run.folder / "rollouts.jsonl")]


def test_an_actor_that_stays_sharded_gives_the_same_tokens(on_two, flags_for):
    flags = flags_for("rlhf", 3, 4, 2) | GREEDY
    apart = flags | {"gather_actor": "no", "rollout_batch_size": 1}
    lockstep = on_two("rlhf", apart, "gather_each_token")  # first, since a pair's first run gathers for its checks too
    gathered, shards = on_two("rlhf", flags), on_two("rlhf", apart)
    assert lockstep.gathers > gathered.gathers and "each layer for each token" in lockstep.log
    assert "decodes on its shards" in shards.log and "on the shards failed" not in shards.log
    assert answers(gathered) == answers(lockstep) == answers(shards)
    (steps, *_), (length, *_) = (tiny.metrics(shards.folder, name) for name in ("decode_steps", "answer_len"))
    assert 4 * length <= steps < 8 * length  # each rank's 4 rows take its one slot in turn


@pytest.mark.parametrize("gather_actor", ["yes", "no"])
def test_carry_over_and_drafts_on_two_ranks_equal_one_rank_with_no_drafts(on_one, on_two, flags_for, gather_actor):
    own = {"round_tokens": 3, "temperature": 0.3, "save_rollouts": True, "actor_learning_rate": 1e-5, "dtype": "fp32"}
    one = on_one("rlhf", flags_for("rlhf", 0, 4, 1) | own | {"draft_tokens": 0})
    drafting = {"draft_tokens": 2, "gather_actor": gather_actor, "rollout_batch_size": 3}
    two = on_two("rlhf", flags_for("rlhf", 3, 4, 2) | own | drafting)
    assert answers(two) == answers(SimpleNamespace(folder=one)) and len(answers(two)) == 17
    assert tiny.metrics(two.folder, "carried_share") == tiny.metrics(one, "carried_share")
    assert max(tiny.metrics(one, "carried_share")) > 0
    tiny.assert_same_weights(one / "actor", two.folder / "actor", tolerance=3e-5)


def test_an_actor_on_the_plain_path_that_stays_sharded_gives_the_same_tokens(tmp_path, on_two, flags_for):
    bloom = tiny.language_model(tmp_path, "bloom", num_hidden_layers=1)
    flags = flags_for("rlhf", 3, 4, 2) | GREEDY | {"actor_model_name_or_path": bloom, "max_steps": 1}
    apart = on_two("rlhf", flags | {"gather_actor": "no"})
    assert answers(on_two("rlhf", flags)) == answers(apart) and "on the shards failed" not in apart.log


@pytest.mark.parametrize("name", RESUMED)
def test_resumed_run_equals_an_unbroken_one_bit_for_bit_and_exports_the_same(
    tmp_path, on_two, flags_for, functions, name
):
    stage, extra = RESUMED[name]
    flags = flags_for("rlhf", stage, 4 * (stage != 1), 2)
    flags |= {
        "enable_ema": True,
        "actor_dropout": 0.1,
        "target_kl": 1,
        "save_rollouts": True,
        "micro_batch_tokens": 200,
    }
    flags |= {"ppo_epochs": 2, "generation_batches": 2, "gradient_accumulation_steps": 3, "max_steps": 2}
    flags |= {key: value.format(functions) if isinstance(value, str) else value for key, value in extra.items()}
    whole = on_two("rlhf", flags).folder
    resumed = on_two("rlhf", flags | {"max_steps": 1, "save_steps": 1}).folder
    on_two("rlhf", flags | {"resume": True, "save_steps": 1, "output_dir": resumed})
    tiny.run("export", resumed, output_dir=tmp_path)
    for role in (folder.name for folder in whole.iterdir() if folder.is_dir() and folder.name != "checkpoints"):
        tiny.assert_same_weights(whole / role, resumed / role)
        tiny.assert_same_weights(whole / role, tmp_path / role)
    assert (whole / "rollouts.jsonl").read_bytes() == (resumed / "rollouts.jsonl").read_bytes()
    assert tiny.metrics(whole, "actor_loss") == tiny.metrics(resumed, "actor_loss")


@pytest.mark.parametrize("name", MOVED)
def test_a_run_goes_on_under_another_rank_count_and_stage(tmp_path, assert_like_one_rank, on_two, flags_for, name):
    command, rank, saving, resuming = MOVED[name]
    for (ranks, stage), own in ((saving, {"max_steps": 2, "save_steps": 2}), (resuming, {"resume": True})):
        flags = flags_for(command, stage, rank, ranks) | MOVING[command] | own | {"output_dir": tmp_path}
        if ranks == 1:
            tiny.run(command, **flags)
        else:
            on_two(command, flags)
    warnings = tiny.fixture_json(tmp_path / "run.json")["warnings"]
    assert f"the number of ranks from {saving[0]} to {resuming[0]}" in str(warnings)
    assert_like_one_rank(tmp_path, command, flags_for(command, 0, rank, 1) | MOVING[command])


@pytest.mark.parametrize("stage", range(4))
def test_one_ranks_nan_gradient_is_skipped_by_all_as_on_one_rank(on_one, on_two, flags_for, stage):
    flags = flags_for("sft", stage, 0, 2) | {"dtype": "bf16" if stage % 2 else "fp32"}
    two = on_two("sft", flags, "poison_second_gradient").folder
    one = on_one("sft", flags_for("sft", 0, 0, 1), "poison_second_gradient")
    assert tiny.metrics(two, "skipped_updates") == [0, 1, 1]
    assert [norm is None for norm in tiny.metrics(two, "grad_norm")] == [False, True, False]
    assert tiny.metrics(two)[-1]["eval_loss"] == pytest.approx(
        tiny.metrics(one)[-1]["eval_loss"], abs=0.02 if stage % 2 else 1e-4
    )


@pytest.mark.parametrize("stage", [0, 2, 3])  # with either, stage 0 runs as stage 1
def test_fp16_and_fp32_gradient_sums_follow_fp32(on_one, on_two, flags_for, stage):
    flags, exact = flags_for("sft", stage, 0, 2), on_two("sft", flags_for("sft", 0, 0, 2)).folder
    wide = on_two("sft", flags | {"dtype": "bf16", "grad_accum_dtype": "fp32"}).folder
    first_norm = tiny.metrics(exact, "grad_norm")[0]
    assert tiny.metrics(wide, "loss") == pytest.approx(tiny.metrics(exact, "loss"), abs=0.05)
    assert tiny.metrics(wide, "grad_norm")[0] == pytest.approx(first_norm, rel=0.05)

    rows = tiny.metrics(on_two("sft", flags | {"dtype": "fp16", "max_steps": 5}, "allow_fp16").folder)
    assert 0.3 * first_norm < rows[-1]["grad_norm"] < 3 * first_norm  # with the loss scale taken out
    one = on_one("sft", flags_for("sft", 0, 0, 1) | {"max_steps": 5})
    assert rows[-1]["eval_loss"] == pytest.approx(tiny.metrics(one)[-1]["eval_loss"], abs=0.02)
    assert rows[-1]["eval_loss"] < rows[0]["start_eval_loss"] - 0.1 and rows[-1]["skipped_updates"] == 0


def test_two_sharded_ranks_save_the_bits_that_one_rank_fuses_and_exports(tmp_path, on_two, flags_for):
    young = {"dtype": "bf16", "only_optimize_lora": True, "lora_learning_rate": 2e-3, "save_steps": 3}
    folder = on_two("sft", flags_for("sft", 3, 4, 2) | young).folder
    model = models.load(folder / "adapter", torch.bfloat16, lora_dim=4)
    layers, saved = lora_layers(model.model), tiny.weights(folder)
    assert not any(torch.equal(layer.base_layer.weight, saved[f"{path}.weight"]) for path, layer in layers.items())
    with fused(model, 2**30):
        assert all(torch.equal(layer.base_layer.weight, saved[f"{path}.weight"]) for path, layer in layers.items())
    tiny.run("export", folder, output_dir=tmp_path)
    tiny.assert_same_weights(folder, tmp_path)


def test_one_ranks_infinite_reward_is_skipped(on_two, flags_for, functions):
    folder = on_two("rlhf", flags_for("rlhf", 3, 4, 2) | {"reward_function": f"{functions}/f.py:infinite_once"}).folder
    assert tiny.metrics(folder, "skipped_updates") == [0, 1, 1]
    assert all(tensor.isfinite().all() for tensor in tiny.weights(folder / "actor").values())


def test_starcoder_tuned_in_bf16_shards_on_its_own_columns_feeds_ppo(tmp_path, on_two, flags_for, common):
    rows = [{"task": row["prompt"], "code": row["chosen"]} for row in tiny.pairs(200)]
    own = {
        "data_path": tiny.write_jsonl(tmp_path / "code.jsonl", rows),
        "eval_data_path": None,
        "chosen_column": "code",
    }
    sft = on_two("sft", common | own | {
        "model_name_or_path": tiny.language_model(tmp_path / "start", "gpt_bigcode", max_position_embeddings=1024),
        "prompt_template": "### Task:\\n{task}\\n### Code:", "data_split": "10,0,0",
        "answer_only_loss": True, "zero_stage": 3,
        "dtype": "bf16", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 16, "max_seq_len": 1024,
        "warmup_ratio": 0.03, "save_steps": 100,
    }).folder  # fmt: skip
    own |= {"actor_model_name_or_path": sft, "max_steps": 2, "max_prompt_seq_len": 48}
    ppo = on_two("rlhf", flags_for("rlhf", 3, 4, 2) | own).folder
    assert tiny.metrics(sft, "step") == [1, 2, 3] and tiny.metrics(ppo, "step") == [1, 2]
    assert {tensor.dtype for tensor in tiny.weights(sft).values()} == {torch.bfloat16}


# The first three share one loop, and `own_dpo` trains the same model as `own_sft`.
OWN_SCRIPT_STAGES = {"own_sft": [0], "own_reward": [3], "own_dpo": [3], "own_rlhf": [0, 3]}


@pytest.mark.parametrize("name", OWN_SCRIPT_STAGES)
def test_scripts_on_the_originals_names_train_alike_and_save_from_rank_0(tmp_path, on_two, flags_for, common, name):
    sft, rlhf = flags_for("sft", 0, 0, 1), flags_for("rlhf", 0, 0, 1)
    flags = {"model": sft["model_name_or_path"], "reward": rlhf["critic_model_name_or_path"]}
    flags |= {key: common[key] for key in ("data_path", "data_output_path")}
    getattr(own_loops, name)(Namespace(**flags, stage=0, output_dir=tmp_path))
    for stage in OWN_SCRIPT_STAGES[name]:
        two = on_two(name, flags | {"stage": stage}).folder
        if name == "own_rlhf":
            for role in ("actor", "actor_ema"):
                tiny.assert_same_training(tmp_path / role, two / role, flags["model"])
            tiny.assert_same_weights(tmp_path / "critic", two / "critic", tolerance=0.03)
            continue
        losses = json.loads((two / "losses.json").read_text())
        assert losses == pytest.approx(json.loads((tmp_path / "losses.json").read_text()), rel=1e-3)
        assert losses[0] == losses[1] and losses[-1] < 0.97 * losses[0]
        tiny.assert_same_weights(tmp_path, two, tolerance=1e-3)


@pytest.fixture
def srun(start_script):
    """Starts step 3 with what Slurm's srun would set for two tasks. Gives each one's output and status."""

    def run(flags):
        job = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "MASTER_PORT": tiny.free_port()}
        tasks = [start_script(MAIN, *tiny.argv(**flags), **job, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"]
        statuses = [task.wait(200) for task in tasks]
        return [(task.stdout + task.stderr, status) for task, status in zip(tasks, statuses, strict=True)]

    return run


def halved(rlhf):
    """For two ZeRO-3 ranks."""
    sizes = {f"per_device_{kind}_batch_size": 4 for kind in ("generation", "training")}
    return rlhf | sizes | {"actor_zero_stage": 3, "critic_zero_stage": 3}


def test_one_ranks_error_ends_the_job_promptly_with_a_checkpoint_and_comes_last(
    tmp_path, steady_rlhf, function, start_script
):
    rlhf = steady_rlhf
    body = (
        f"if os.environ['RANK'] == '1' and len(calls) > 1: open('{tmp_path}/failed', 'w'); raise KeyError('only "
        "here')\n    return [0] * len(answers)"
    )
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    launcher = [
        "-m",
        "deepspeed.launcher.runner",  # the `deepspeed` command
        "--hostfile",
        tmp_path / "hostfile",
        "--no_ssh_check",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        tiny.free_port(),
    ]
    flags = {"reward_function": function(body), "status_file": tmp_path / "s", "output_dir": tmp_path / "out"}
    result = start_script(*launcher, MAIN, *tiny.argv(**halved(rlhf) | flags))
    status = result.wait()
    assert "only here" in json.loads((tmp_path / "s").read_text())["message"]
    assert status == 2 and time.time() - (tmp_path / "failed").stat().st_mtime < 25
    assert "Traceback" not in result.stderr
    assert re.search(r"KeyError: 'only here'.*checkpoint of update 1. \[rank 1\]$", result.stderr.strip())
    for name in ("out", "whole"):
        own = {"reward_function": function("return [0] * len(answers)"), "output_dir": tmp_path / name}
        tiny.run("rlhf", **rlhf | own, resume=True)
    tiny.assert_same_training(tmp_path / "out/actor", tmp_path / "whole/actor", rlhf["actor_model_name_or_path"])


def test_gpus_starts_ranks_that_stop_at_a_signal_and_resume_to_the_same_end(tmp_path, on_two, flags_for):
    flags = flags_for("sft", 1, 0, 2) | {"max_steps": 60}
    whole = on_two("sft", flags).folder

    def start(**given):
        command = [sys.executable, "-m", "dschat", "sft", *tiny.argv(**given, output_dir=tmp_path)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=tiny.fresh_environment(), cwd=tiny.ROOT, **pipes)

    with start(**flags, gpus=2) as first:
        assert next(line for line in first.stdout if line.startswith("Update")).endswith(" left\n")
        first.terminate()
        assert "Stopped by SIGTERM" in first.stdout.read() and first.wait() == 143
    with start(resume=True) as second:
        assert "on 2 rank(s)" in second.stdout.read() and second.wait() == 0
    tiny.assert_same_weights(whole, tmp_path)


def test_a_stalled_rank_ends_the_job_with_a_checkpoint_and_the_phase_named(tmp_path, rlhf, function, srun):
    body = "time.sleep(999 * int(os.environ['RANK']) * (len(calls) > 1)); return [0] * len(answers)"
    outputs = srun(halved(rlhf) | {"stall_timeout": 12, "reward_function": function(body), "output_dir": tmp_path})
    assert [status for _, status in outputs] == [1, 1] and (tmp_path / "checkpoints/step-1").exists()
    assert re.search("No progress for 12 s .*update 1.*rank 1: reward function", "".join(text for text, _ in outputs))


def test_a_rank_that_is_killed_in_a_save_is_not_blamed_on_the_disk(tmp_path, rlhf, function, srun):
    body = (
        "from dschat.utils.model.files import weight_files\n    if os.environ['RANK'] == '1' and len(calls) > 1: "
        "weight_files.save_file = lambda *_: os.kill(os.getpid(), 9)\n    return [0] * len(answers)"
    )
    flags = {"reward_function": function(body), "reward_workers": 0, "output_dir": tmp_path, "save_steps": 1}
    (text, status), _ = srun(halved(rlhf) | flags)
    assert status == 1 and "Traceback" not in text and "disk" not in text
    assert re.search("Another rank has gone in the phase: saving a checkpoint.*checkpoint of update 1", text)

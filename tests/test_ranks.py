"""Two real ranks over gloo, against one rank with the same global batch."""

import json
import re
import subprocess
import sys
import time
from argparse import Namespace

import conventions
import own_loops
import pytest
import rank_worker
import tiny
import tool_world
import torch

pytestmark = pytest.mark.xdist_group("ranks")
MAIN = "training/step3_rlhf_finetuning/main.py"
OWN_SCRIPTS = ["own_sft", "own_reward", "own_dpo", "own_rlhf"]
SETTINGS = {
    **{f"zero{stage}-{rank}": (stage, rank, {}) for stage in range(4) for rank in (0, 4)},
    "offload2": (2, 0, {"offload": True}),
    "offload3": (3, 4, {"offload": True, "recompute_layers": 2}),
}


def torchrun(*arguments, **environment):
    return tiny.shell(
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        f"--master_port={tiny.free_port()}",
        *arguments,
        **environment,
    )


def launch(folder, cases):
    listed = {
        name: {"command": command, "argv": tiny.argv(**{"output_dir": folder / name} | flags), "twists": twists}
        for name, (command, flags, *twists) in cases.items()
    }
    (folder / "cases.json").write_text(json.dumps(listed))
    result = torchrun("tests/rank_worker.py", folder / "cases.json")
    assert result.returncode == 0, result.stdout[-1500:] + result.stderr[-5000:]
    return json.loads((folder / "cases.0").read_text()), result.stdout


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
def two_ranks(tmp_path_factory, store, flags_for, common):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "f.py").write_text(
        "import os\ncalls = []\ndef length(answers): return [len(a) for a in answers]\n"
        "def one_row(answers, n): return [sum(map(ord, a)) * (own == 1) for a, own in zip(answers, n)]\n"
        "def nan_once(answers):\n    calls.append(1)\n    return [float('nan') if len(calls) == 2 and "
        "os.environ['RANK'] == '1' else 0] * len(answers)\n"
    )
    tiny.write_jsonl(folder / "numbered.jsonl", [row | {"n": n} for n, row in enumerate(tiny.pairs(17))])
    cases = {
        f"{command}-{name}": (command, flags_for(command, stage, rank, 2) | extra)
        for command in ("sft", "reward", "rlhf")
        for name, (stage, rank, extra) in SETTINGS.items()
    }
    cases |= {
        name: (command, flags_for(command, 3, 4, 2) | extra) for name, (command, extra) in variants(folder).items()
    }

    sharded = flags_for("rlhf", 3, 4, 2)
    greedy = sharded | {"greedy": True, "save_rollouts": True, "rollout_batch_size": 3, "max_steps": 2}
    apart = greedy | {"gather_actor": "no", "rollout_batch_size": 1}
    cases |= {"gathered": ("rlhf", greedy), "lockstep": ("rlhf", apart, "gather_each_token"), "shards": ("rlhf", apart)}
    bloom = greedy | {
        "actor_model_name_or_path": tiny.language_model(store / "bloom", "bloom", num_hidden_layers=1),
        "max_steps": 1,
    }
    cases |= {"bloom-gathered": ("rlhf", bloom), "bloom-lockstep": ("rlhf", bloom | {"gather_actor": "no"})}
    for length in (8, 64):
        fixed = {"max_answer_seq_len": length, "eos_token": "~", "micro_batch_tokens": 9999, "max_steps": 1}
        cases[f"length{length}"] = ("rlhf", sharded | fixed)

    for name, (stage, extra) in RESUMED.items():
        flags = flags_for("rlhf", stage, 4 * (stage != 1), 2) | {
            "enable_ema": True,
            "actor_dropout": 0.1,
            "target_kl": 1,
            "save_rollouts": True,
        }
        flags |= {"micro_batch_tokens": 200}
        flags |= {"ppo_epochs": 2, "generation_batches": 2, "gradient_accumulation_steps": 3, "max_steps": 2} | extra
        flags = {key: value.format(folder) if isinstance(value, str) else value for key, value in flags.items()}
        cases |= {f"whole-{name}": ("rlhf", flags), f"part-{name}": ("rlhf", flags | {"max_steps": 1, "save_steps": 1})}
        cases[f"rest-{name}"] = (
            "rlhf",
            flags | {"resume": True, "save_steps": 1, "output_dir": folder / f"part-{name}"},
        )

    for name, (command, rank, saved, resumed) in MOVED.items():
        first, then = (flags_for(command, stage, rank, ranks) | MOVING[command] for ranks, stage in (saved, resumed))
        first |= {"max_steps": 2, "save_steps": 2, "output_dir": folder / f"moved-{name}"}
        if saved[0] == 1:
            tiny.run(command, **first)
        cases[f"moved-{name}"] = (command, first if saved[0] == 2 else then | {"resume": True})

    for stage in range(4):
        sft = flags_for("sft", stage, 0, 2)
        cases[f"poisoned{stage}"] = ("sft", sft | {"dtype": "bf16" if stage % 2 else "fp32"}, "poison_second_gradient")
        cases[f"fp16-{stage}"] = ("sft", sft | {"dtype": "fp16", "max_steps": 5}, "allow_fp16")
        cases[f"wide-sums{stage}"] = ("sft", sft | {"dtype": "bf16", "grad_accum_dtype": "fp32"})
    cases["nan-reward"] = ("rlhf", sharded | {"reward_function": f"{folder}/f.py:nan_once"})

    rows = [{"task": row["prompt"], "code": row["chosen"]} for row in tiny.pairs(200)]
    own = {"data_path": tiny.write_jsonl(folder / "code.jsonl", rows), "eval_data_path": None, "chosen_column": "code"}
    cases["case-c"] = ("sft", common | own | {
        "model_name_or_path": tiny.language_model(store / "starcoder", "gpt_bigcode", max_position_embeddings=1024),
        "prompt_template": "### Task:\\n{task}\\n### Code:", "data_split": "10,0,0",
        "answer_only_loss": True, "zero_stage": 3,
        "dtype": "bf16", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 16, "max_seq_len": 1024,
        "warmup_ratio": 0.03, "save_steps": 100,
    })  # fmt: skip
    cases["after-c"] = (
        "rlhf",
        sharded | own | {"actor_model_name_or_path": folder / "case-c", "max_steps": 2, "max_prompt_seq_len": 48},
    )
    cases["conventions"] = ("grpo", conventions.flags(folder) | {"per_device_generation_batch_size": 2})
    cases |= episodes(folder, ranks=2)
    for name in TODAYS:
        tiny.shaped_model(folder / f"{name}-start", name)
        cases[name] = ("dpo", todays(folder, name, flags_for("dpo", 3, 0, 2)) | {"recompute_layers": 3})
    cases |= {name: (name.partition(" ")[0], flags) for name, flags in own_scripts(flags_for).items()}
    return folder, *launch(folder, cases)


TODAYS = {
    "qwen3_5": {},
    "gemma4_text+shared_kv": {},
    "gpt_oss": {},
    "qwen3_moe": {"lora_dim": 4, "lora_module_name": "layers.,experts,mlp.gate.", "only_optimize_lora": True},
}


def todays(folder, name, flags):
    return flags | TODAYS[name] | {"model_name_or_path": folder / f"{name}-start", "max_steps": 2}


@pytest.mark.parametrize("name", TODAYS)
def test_todays_families_learn_the_same_sharded_and_recomputed_as_on_one_rank(tmp_path, two_ranks, flags_for, name):
    folder = two_ranks[0]
    tiny.run("dpo", **todays(folder, name, flags_for("dpo", 0, 0, 1)), recompute_layers=0, output_dir=tmp_path)
    assert tiny.metrics(folder / name, "grad_norm") == pytest.approx(tiny.metrics(tmp_path, "grad_norm"), rel=2e-3)
    tiny.assert_same_training(tmp_path, folder / name, folder / f"{name}-start")


def episodes(folder, ranks):
    """On the shards, beside a teacher, and with held-out prompts that the ranks cannot share evenly."""
    (folder := folder / "world").mkdir()
    flags, _ = tool_world.make(folder, [tool_world.call("look")], ["look"], edit=tool_world.favour(0, 10))
    flags |= {
        "environment": f"{folder}/t.py:Counter",
        "reward_function": f"{folder}/t.py:looks",
        "max_answer_seq_len": 20,
    }
    flags |= {"teacher_model_name_or_path": flags["actor_model_name_or_path"], "eval_prompts": 3, "eval_samples": 2}
    flags |= {"per_device_generation_batch_size": 2 // ranks, "eval_steps": 2}
    flags |= {"actor_zero_stage": 3, "gather_actor": "no"} if ranks > 1 else {}
    return {"episodes": ("grpo", flags), "evaluated": ("eval", flags)}


def own_scripts(flags_for):
    sft, rlhf = flags_for("sft", 0, 0, 1), flags_for("rlhf", 0, 0, 1)
    flags = {"model": sft["model_name_or_path"], "reward": rlhf["critic_model_name_or_path"]}
    flags |= {"data_path": sft["data_path"].replace("uneven", "train"), "data_output_path": sft["data_output_path"]}
    return {f"{name} {stage}": flags | {"stage": stage} for name in OWN_SCRIPTS for stage in (0, 3)}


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
def assert_like_one_rank(tmp_path_factory):
    folders = {}

    def one_rank(command, flags):
        """Many settings are compared with the same run."""
        if (key := repr((command, flags))) not in folders:
            folders[key] = tmp_path_factory.mktemp("one")
            tiny.run(command, **flags, output_dir=folders[key])
        return folders[key]

    def check(two, command, flags):
        prefixes = ("actor_", "critic_") if command == "rlhf" else ("",)
        frozen = {prefix + name: 0 for prefix in prefixes for name in ("learning_rate", "lora_learning_rate")}
        one, start = one_rank(command, flags), one_rank(command, flags | frozen | {"max_steps": 1})
        for below in ["actor", "critic"][: 1 + bool(flags["critic_model_name_or_path"])] if command == "rlhf" else [""]:
            tiny.assert_same_training(one / below, two / below, start / below)
        if flags.get("enable_ema"):
            tiny.assert_same_training(one / "actor_ema", two / "actor_ema", start / "actor")
        name = "reward" if command == "rlhf" else "loss"
        assert tiny.metrics(two, name) == pytest.approx(tiny.metrics(one, name), abs=1e-3)
        assert tiny.metrics(two, "grad_norm") == pytest.approx(tiny.metrics(one, "grad_norm"), rel=2e-3)

    return check


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("command", ["sft", "reward", "rlhf"])
def test_two_ranks_train_like_one(assert_like_one_rank, two_ranks, flags_for, command, setting):
    assert_like_one_rank(two_ranks[0] / f"{command}-{setting}", command, flags_for(command, 0, SETTINGS[setting][1], 1))


@pytest.mark.parametrize("name", variants(""))
def test_sharded_variants_train_like_one_rank(assert_like_one_rank, two_ranks, flags_for, name):
    command, extra = variants(two_ranks[0])[name]
    assert_like_one_rank(two_ranks[0] / name, command, flags_for(command, 0, 4, 1) | extra)


def test_reward_functions_in_each_convention_score_alike_on_two_ranks(two_ranks):
    conventions.assert_scored_as_by_hand(two_ranks[0] / "conventions")


def test_episodes_and_their_evaluation_are_those_of_one_rank(tmp_path, two_ranks):
    for name, (command, flags) in episodes(tmp_path, ranks=1).items():
        tiny.run(command, **flags, output_dir=tmp_path / name)
    for file in ("episodes/rollouts.jsonl", "episodes/eval_answers.jsonl", "evaluated/answers.jsonl"):
        assert tiny.read_jsonl(tmp_path / file) == tiny.read_jsonl(two_ranks[0] / file) != []
    tiny.assert_same_training(tmp_path / "episodes/actor", two_ranks[0] / "episodes/actor", tmp_path / "world/model")


def test_two_ranks_were_compared_where_one_had_only_flat_groups_and_with_all_groups_flat(two_ranks):
    assert tiny.metrics(two_ranks[0] / "flat", "flat_groups") == [7 / 8, 1, 1]


def test_zero3_on_one_rank_unfuses_its_own_shard_exactly(assert_like_one_rank, two_ranks, flags_for):
    assert_like_one_rank(two_ranks[0] / "rlhf-zero0-4", "rlhf", flags_for("rlhf", 3, 4, 1))


def test_gathers_do_not_grow_with_the_answer_and_an_actor_that_stays_sharded_gives_the_same_tokens(two_ranks):
    folder, results, out = two_ranks
    assert tiny.metrics(folder / "length64", "answer_len")[0] > 40
    assert results["length8"]["gathers"] == results["length64"]["gathers"] > 0
    assert results["lockstep"]["gathers"] > results["gathered"]["gathers"] and "each layer for each token" in out
    assert "decodes on its shards" in out and "on the shards failed" not in out
    for names in (("gathered", "lockstep", "shards"), ("bloom-gathered", "bloom-lockstep")):
        answers = [[row["answer"] for row in tiny.read_jsonl(folder / name / "rollouts.jsonl")] for name in names]
        assert answers[1:] == answers[:-1]
    (steps, *_), (length, *_) = (tiny.metrics(folder / "shards", name) for name in ("decode_steps", "answer_len"))
    assert 4 * length <= steps < 8 * length  # each rank's 4 rows take its one slot in turn


@pytest.mark.parametrize("name", RESUMED)
def test_resumed_run_equals_an_unbroken_one_bit_for_bit_and_exports_the_same(tmp_path, two_ranks, name):
    whole, resumed = two_ranks[0] / f"whole-{name}", two_ranks[0] / f"part-{name}"
    tiny.run("export", resumed, output_dir=tmp_path)
    for role in (folder.name for folder in whole.iterdir() if folder.is_dir()):
        tiny.assert_same_weights(whole / role, resumed / role)
        tiny.assert_same_weights(whole / role, tmp_path / role)
    assert (whole / "rollouts.jsonl").read_bytes() == (resumed / "rollouts.jsonl").read_bytes()
    assert tiny.metrics(whole, "actor_loss") == tiny.metrics(resumed, "actor_loss")


@pytest.mark.parametrize("name", MOVED)
def test_a_run_goes_on_under_another_rank_count_and_stage(assert_like_one_rank, two_ranks, flags_for, name):
    (command, rank, _, (ranks, stage)), folder = MOVED[name], two_ranks[0] / f"moved-{name}"
    if ranks == 1:
        tiny.run(command, **flags_for(command, stage, rank, 1) | MOVING[command], resume=True, output_dir=folder)
    assert f"the number of ranks from {3 - ranks} to {ranks}" in str(tiny.fixture_json(folder / "run.json")["warnings"])
    assert_like_one_rank(folder, command, flags_for(command, 0, rank, 1) | MOVING[command])


@pytest.mark.parametrize("stage", range(4))
def test_one_ranks_nan_gradient_is_skipped_by_all_as_on_one_rank(tmp_path, two_ranks, flags_for, stage):
    with rank_worker.poison_second_gradient():
        tiny.run("sft", **flags_for("sft", 0, 0, 1), output_dir=tmp_path)
    two = two_ranks[0] / f"poisoned{stage}"
    assert tiny.metrics(two, "skipped_updates") == [0, 1, 1]
    assert [norm is None for norm in tiny.metrics(two, "grad_norm")] == [False, True, False]
    assert tiny.metrics(two)[-1]["eval_loss"] == pytest.approx(
        tiny.metrics(tmp_path)[-1]["eval_loss"], abs=0.02 if stage % 2 else 1e-4
    )


@pytest.mark.parametrize("stage", range(4))
def test_fp16_and_fp32_gradient_sums_follow_fp32(tmp_path, two_ranks, flags_for, stage):
    folder = two_ranks[0]
    assert tiny.metrics(folder / f"wide-sums{stage}", "loss") == pytest.approx(
        tiny.metrics(folder / "sft-zero0-0", "loss"), abs=0.05
    )
    rows, first_norm = tiny.metrics(folder / f"fp16-{stage}"), tiny.metrics(folder / "sft-zero0-0", "grad_norm")[0]
    assert tiny.metrics(folder / f"wide-sums{stage}", "grad_norm")[0] == pytest.approx(first_norm, rel=0.05)
    assert 0.3 * first_norm < rows[-1]["grad_norm"] < 3 * first_norm  # with the loss scale taken out
    tiny.run("sft", **flags_for("sft", 0, 0, 1) | {"max_steps": 5 - rows[-1]["skipped_updates"]}, output_dir=tmp_path)
    assert rows[-1]["eval_loss"] == pytest.approx(tiny.metrics(tmp_path)[-1]["eval_loss"], abs=0.08)
    assert rows[-1]["eval_loss"] < rows[0]["start_eval_loss"] - 0.1


def test_one_ranks_nan_reward_is_skipped_and_case_c_feeds_ppo(two_ranks):
    folder = two_ranks[0]
    assert tiny.metrics(folder / "nan-reward", "skipped_updates") == [0, 1, 1]
    assert all(tensor.isfinite().all() for tensor in tiny.weights(folder / "nan-reward/actor").values())
    assert tiny.metrics(folder / "case-c", "step") == [1, 2, 3] and tiny.metrics(folder / "after-c", "step") == [1, 2]
    assert {tensor.dtype for tensor in tiny.weights(folder / "case-c").values()} == {torch.bfloat16}


@pytest.mark.parametrize("name", OWN_SCRIPTS)
def test_scripts_on_the_originals_names_train_alike_and_save_from_rank_0(tmp_path, two_ranks, flags_for, name):
    flags = own_scripts(flags_for)[f"{name} 0"]
    getattr(own_loops, name)(Namespace(**flags, output_dir=tmp_path))
    for two in (two_ranks[0] / f"{name} {stage}" for stage in (0, 3)):
        if name == "own_rlhf":
            for role in ("actor", "actor_ema"):
                tiny.assert_same_training(tmp_path / role, two / role, flags["model"])
            tiny.assert_same_weights(tmp_path / "critic", two / "critic", tolerance=0.03)
            continue
        losses = json.loads((two / "losses.json").read_text())
        assert losses == pytest.approx(json.loads((tmp_path / "losses.json").read_text()), rel=1e-3)
        assert losses[0] == losses[1] and losses[-1] < 0.97 * losses[0]
        tiny.assert_same_weights(tmp_path, two, tolerance=1e-3)


def srun(flags):
    """What Slurm's srun would set for two tasks."""
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "MASTER_PORT": tiny.free_port()}
    options = {"cwd": tiny.ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    tasks = [
        subprocess.Popen(
            [sys.executable, MAIN, *tiny.argv(**flags)],
            env=tiny.fresh_environment(**job, SLURM_PROCID=n, SLURM_LOCALID=n),
            **options,
        )
        for n in "01"
    ]
    return [(task.communicate(timeout=200)[0], task.returncode) for task in tasks]


def halved(rlhf):
    """For two ZeRO-3 ranks."""
    sizes = {f"per_device_{kind}_batch_size": 4 for kind in ("generation", "training")}
    return rlhf | sizes | {"actor_zero_stage": 3, "critic_zero_stage": 3}


def test_one_ranks_error_ends_the_job_promptly_with_a_checkpoint_and_comes_last(tmp_path, rlhf, function):
    body = (
        f"if os.environ['RANK'] == '1' and len(calls) > 1: open('{tmp_path}/failed', 'w'); raise KeyError('only "
        "here')\n    return [0] * len(answers)"
    )
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    launcher = [
        "deepspeed",
        "--hostfile",
        tmp_path / "hostfile",
        "--no_ssh_check",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        tiny.free_port(),
    ]
    flags = {"reward_function": function(body), "status_file": tmp_path / "s", "output_dir": tmp_path / "out"}
    result = tiny.shell(*launcher, MAIN, *tiny.argv(**halved(rlhf) | flags))
    assert "only here" in json.loads((tmp_path / "s").read_text())["message"]
    assert result.returncode == 2 and time.time() - (tmp_path / "failed").stat().st_mtime < 25
    assert "Traceback" not in result.stderr
    assert re.search(r"KeyError: 'only here'.*checkpoint of update 1. \[rank 1\]$", result.stderr.strip())
    for name in ("out", "whole"):
        own = {"reward_function": function("return [0] * len(answers)"), "output_dir": tmp_path / name}
        tiny.run("rlhf", **rlhf | own, resume=True)
    tiny.assert_same_training(tmp_path / "out/actor", tmp_path / "whole/actor", rlhf["actor_model_name_or_path"])


def test_a_stalled_rank_ends_the_job_with_a_checkpoint_and_the_phase_named(tmp_path, rlhf, function):
    body = "time.sleep(999 * int(os.environ['RANK']) * (len(calls) > 1)); return [0] * len(answers)"
    outputs = srun(halved(rlhf) | {"stall_timeout": 12, "reward_function": function(body), "output_dir": tmp_path})
    assert [status for _, status in outputs] == [1, 1] and (tmp_path / "checkpoints/step-1").exists()
    assert re.search("No progress for 12 s .*update 1.*rank 1: reward function", "".join(text for text, _ in outputs))


def test_a_rank_that_is_killed_in_a_save_is_not_blamed_on_the_disk(tmp_path, rlhf, function):
    body = (
        "from dschat.utils.model.files import weight_files\n    if os.environ['RANK'] == '1' and len(calls) > 1: "
        "weight_files.save_file = lambda *_: os.kill(os.getpid(), 9)\n    return [0] * len(answers)"
    )
    flags = {"reward_function": function(body), "output_dir": tmp_path, "save_steps": 1}
    (text, status), _ = srun(halved(rlhf) | flags)
    assert status == 1 and "Traceback" not in text and "disk" not in text
    assert re.search("Another rank has gone in the phase: saving a checkpoint.*checkpoint of update 1", text)

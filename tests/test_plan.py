import json
import re
from dataclasses import replace

import pytest
import tiny
import torch
from launchers import plan_arguments, tuned_launchers
from update_docs import header

from dschat.tools.plan import plan_for
from dschat.utils import log
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.trained import Trained
from dschat.utils.errors import DoesNotFit, RunError
from dschat.utils.flags import command_line
from dschat.utils.overriding import overridden
from dschat.utils.plan.describing import verdict
from dschat.utils.plan.machine import GIB, container_limit

pytestmark = pytest.mark.xdist_group("plans")  # so that each model is measured once
POLYGLOT = """rlhf --actor_model_name_or_path EleutherAI/polyglot-ko-5.8b --critic_model_name_or_path gpt2-medium
    --per_device_generation_batch_size 8 --per_device_training_batch_size 8 --gradient_accumulation_steps 16"""
OPT = """rlhf --actor_model_name_or_path facebook/opt-{} --critic_model_name_or_path facebook/opt-350m
    --max_prompt_seq_len 1024 --max_answer_seq_len 1024"""
STARCODER = """sft --model_name_or_path bigcode/starcoder --gpus 8 --per_device_train_batch_size 2
    --gradient_accumulation_steps 16 --max_seq_len 1024"""
LLAMA_7B = """rlhf --actor_model_name_or_path meta-llama/Llama-2-7b-hf --reward_function f.py:f --samples_per_prompt 4
    --advantage_estimator grpo --per_device_generation_batch_size {0} --per_device_training_batch_size {1} --gpus {2}"""
LLAMA_70B = """rlhf --actor_model_name_or_path meta-llama/Llama-2-70b-hf --gpus 8 --nodes 2
    --critic_model_name_or_path meta-llama/Llama-2-7b-hf --actor_zero_stage 3 --critic_zero_stage 3 --offload"""


def plan(*lines):
    """As a step's main.py would."""
    with overridden(command_line, is_script=True):
        return plan_for(" ".join(lines).split())


def assert_advice_fits(refused, *lines):
    assert not refused.fits and 1 <= len(refused.advice) <= 3
    for advice in refused.advice:
        added, _, dropped = advice.partition(" (")[0].partition("leave out ")
        kept = [word for word in " ".join(lines).split() if word not in dropped.split()]
        assert plan(*kept, added.removesuffix(", and ")).fits
        assert ("does not change" in advice) == (not re.search("lora|seq_len", advice))


@pytest.mark.parametrize(
    "launcher", tuned_launchers(), ids=lambda path: f"{path.parts[-5][:5]}/{'/'.join(path.parts[-3:])}"
)
def test_each_tuned_launcher_fits_with_8_percent_to_spare_as_its_header_says(launcher):
    planned = plan_for(plan_arguments(launcher))
    assert planned.gpu_peak <= 0.92 * 79 * GIB
    stated, current = (re.findall(r"(\d+) of 79", text) for text in (launcher.read_text(), header(planned)))
    assert abs(int(stated[0]) - int(current[0])) <= 3, "run python scripts/update_docs.py"


def test_polyglot_on_one_card_fits_with_lora_and_is_refused_in_full(capsys):
    assert (
        tiny.run("plan", *POLYGLOT.split(), actor_lora_dim=128, only_optimize_lora=True, gpu_memory_gib=24, json=True)
        == 0
    )
    assert json.loads(capsys.readouterr().out)["trainable_parameters"] == 28 * 128 * 16 * 4096
    assert plan(POLYGLOT, "--actor_lora_dim 128").fits
    assert tiny.run("plan", *POLYGLOT.split(), gpus=1, gpu_memory_gib=79, host_memory_gib=64, json=True) == 3
    result = json.loads(capsys.readouterr().out)
    assert result["trainable_parameters"] == 5885059072 and "--actor_lora_dim" in result["advice"][0]
    assert_advice_fits(plan(POLYGLOT, "--host_memory_gib 64"), POLYGLOT, "--host_memory_gib 64")


def test_opt_fits_at_2048_tokens_and_starcoder_only_when_sharded():
    assert plan(OPT.format("1.3b")).fits
    assert plan(OPT.format("13b"), "--gpus 8 --actor_zero_stage 3 --critic_zero_stage 3 --actor_lora_dim 128").fits
    assert plan(STARCODER, "--zero_stage 3").fits
    assert_advice_fits(refused := plan(STARCODER, "--zero_stage 0"), STARCODER, "--zero_stage 0")
    assert "GPU memory is short" in verdict(refused) and "--zero_stage" in refused.advice[0]


def test_plans_for_llama_7b_and_70b_name_the_memory_that_is_short():
    offloaded = LLAMA_7B.format(32, 128, 8), "--actor_zero_stage 2 --offload --host_memory_gib 128"
    assert_advice_fits(refused := plan(*offloaded), *offloaded)
    assert "host RAM is short" in verdict(refused) and "GPU memory is short" not in verdict(refused)
    assert "GPU memory is short" in verdict(
        plan(LLAMA_7B.format(64, 256, 4), "--actor_zero_stage 0 --skip_memory_check")
    )
    assert plan(LLAMA_7B.format(64, 256, 4), "--actor_zero_stage 2 --host_memory_gib 128").fits
    assert "host RAM is short" in verdict(plan(LLAMA_70B, "--host_memory_gib 512 --skip_memory_check"))
    assert plan(LLAMA_70B, "--host_memory_gib 512 --actor_lora_dim 64").fits


@pytest.mark.parametrize(
    ("model", "per_token", "in_window", "per_row"),
    [  # layers x KV heads x width of a head, for a key and a value in bf16
        ("Qwen/Qwen3-8B", 36 * 8 * 128 * 4, 0, 0),
        ("Qwen/Qwen3-30B-A3B", 48 * 4 * 128 * 4, 0, 0),
        ("Qwen/Qwen3.5-9B", 8 * 4 * 256 * 4, 0, 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)),
        ("google/gemma-3-12b-it", 8 * 8 * 256 * 4, 40 * 8 * 256 * 4, 0),
        ("google/gemma-4-31B-it", 10 * 4 * 512 * 4, 50 * 16 * 256 * 4, 0),
        ("google/gemma-4-12B-it", 8 * 1 * 512 * 4, 40 * 8 * 256 * 4, 0),
        ("openai/gpt-oss-20b", 12 * 8 * 64 * 4, 12 * 8 * 64 * 4, 0),
    ],
)
def test_the_cache_of_todays_models_is_planned_layer_by_layer(model, per_token, in_window, per_row):
    found = plan(f"grpo --actor_model_name_or_path {model} --actor_lora_dim 8 --reward_function f.py:f --data_path d")
    actor = found.estimator.main
    assert (actor.kv - actor.sliding_kv, actor.sliding_kv, actor.row_states) == (per_token, in_window, per_row)
    assert actor.packs and not actor.whole_logits and actor.trainable < 0.01 * actor.parameters
    assert found.estimate.gpu["rollout"]["recurrent states"] >= found.chunks.rollout_rows * per_row


def test_an_moe_in_4_bits_fits_a_24_gib_card():
    line = "sft --model_name_or_path Qwen/Qwen3-30B-A3B --lora_dim 8 --only_optimize_lora --load_in_4bit"
    found = plan(line, "--gpu_memory_gib 24")
    assert found.fits and 29e9 / 2 < found.estimator.main.weight_bytes < 19e9


def test_a_model_that_cannot_be_traced_is_planned_high_and_the_plan_says_so(tmp_path):
    def planned(cap):
        tiny.config("gemma2", attn_logit_softcapping=cap).save_pretrained(tmp_path / str(cap))
        return plan(f"sft --model_name_or_path {tmp_path / str(cap)} --max_seq_len 256").estimator

    untraced, traced = planned(50.0), planned(None)
    assert untraced.main.kept_per_layer > traced.main.kept_per_layer
    assert "could not trace the model" in " ".join(untraced.notes) and "trace" not in " ".join(traced.notes)


def test_ten_times_the_sequences_stay_within_the_budget_and_explicit_sizes_win():
    large = plan(POLYGLOT, "--actor_lora_dim 128 --gradient_accumulation_steps 160")
    assert large.gpu_peak < 0.92 * 79 * GIB and 100 < large.chunks.rollout_rows < 1280
    chunks = plan(POLYGLOT, "--actor_lora_dim 128 --micro_batch_tokens 16384 --rollout_batch_size 7").chunks
    assert (chunks.micro_batch_tokens, chunks.rollout_rows) == (16384, 7) and 0 < chunks.recompute_layers["actor"] < 28


def test_the_plan_counts_a_groups_prompt_once_and_leaves_room_for_its_gathered_keys():
    one_group = LLAMA_7B.format(1, 4, 1), "--actor_lora_dim 8 --max_prompt_seq_len 2000 --max_answer_seq_len 100"
    assert plan(*one_group).chunks.micro_batch_tokens == 2000 + 4 * 100
    assert plan(*one_group, "--actor_dropout 0.1 --recompute_layers 32").chunks.micro_batch_tokens == 4 * 2100
    assert plan(*one_group).chunks.keys_per_token == 4
    # 32 heads of 128 in bf16: a key and a value, their gradients, and a copy of those.
    assert plan(*one_group).estimator.main.gathered_key == 3 * 2 * 32 * 128 * 2
    tree = plan(*one_group, "--samples_per_prompt 16 --per_device_training_batch_size 16 --recompute_layers 32")
    flat = tree.estimator.estimate(replace(tree.chunks, keys_per_token=1))
    assert tree.estimate.gpu["training"]["activations"] - flat.gpu["training"]["activations"] > 0.5 * GIB


def test_the_plan_counts_a_prompts_pages_once_and_gives_up_pages_before_slots():
    groups = LLAMA_7B.format(8, 32, 1), "--actor_lora_dim 8 --max_prompt_seq_len 1025 --max_answer_seq_len 1024"
    roomy, tight, tighter = (plan(*groups, "--gpu_memory_gib", gib).chunks for gib in ("79", "40", "24"))
    assert (roomy.rollout_rows, roomy.cache_tokens) == (32, 8 * 992 + 32 * 1056)  # at worst, for a prompt of 1,024
    assert tight.rollout_rows == 32 and 8 * 1024 + 32 * 512 <= tight.cache_tokens < roomy.cache_tokens
    assert tighter.rollout_rows < 32


def test_the_plan_counts_only_the_window_of_a_sliding_layer(tmp_path):
    def cache_gib(kinds):
        settings = {"use_sliding_window": True, "sliding_window": 64, "max_position_embeddings": 2**18}
        tiny.shaped_config("qwen3", layer_types=kinds, **settings).save_pretrained(tmp_path)
        flags = "--reward_function f.py:f --max_answer_seq_len 200000 --max_prompt_seq_len 8 --skip_memory_check"
        return plan(f"rlhf --actor_model_name_or_path {tmp_path}", flags).estimate.gpu["rollout"]["KV cache"]

    # Two layers and half of one for growing, against one and that half.
    full, mixed = (cache_gib([kind, "full_attention"]) for kind in ("full_attention", "sliding_attention"))
    assert mixed / full == pytest.approx(1.5 / 2.5, abs=0.01)


def test_an_actor_too_large_to_gather_decodes_the_way_that_moves_less_unless_the_flag_says_otherwise():
    large, small = (
        (LLAMA_70B.removesuffix("--offload"), "--actor_lora_dim 64"),
        (LLAMA_7B.format(8, 32, 8), "--actor_zero_stage 3"),
    )
    chosen = plan(*large)
    assert chosen.chunks.on_shards and not chosen.chunks.gather_actor
    # Each of 80 layers puts together q, k and v, attention, its output, gate and up, and down, for 15 other ranks.
    in_layers, in_fp32_logits = 80 * (10240 + 8192 + 8192 + 2 * 28672 + 8192) * 2, 32000 * 4
    by_hand = (in_layers + in_fp32_logits) * 15 * chosen.chunks.rollout_rows
    assert chosen.estimator.step_bytes(chosen.chunks) == pytest.approx(by_hand, rel=0.01)
    crowded = plan(*large, "--nodes 16 --per_device_generation_batch_size 128").chunks
    assert not crowded.on_shards and not crowded.gather_actor
    assert "--gather_actor auto" in plan(*large, "--gather_actor yes").advice[0]
    assert plan(*small).chunks.gather_actor and plan(*small, "--gather_actor no").chunks.on_shards
    assert plan(small[0], "--gather_actor no").estimator.workload.main.zero_stage == 3
    with pytest.raises(RunError, match="needs --actor_zero_stage 3"):
        plan(small[0], "--gather_actor no --actor_zero_stage 2")


def test_a_run_that_cannot_fit_is_refused_before_weights_load(tmp_path, rlhf):
    tiny.config("gpt_neox").save_pretrained(tmp_path), tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(DoesNotFit, match="host RAM is short"):
        tiny.run("rlhf", **rlhf | {"actor_model_name_or_path": tmp_path}, host_memory_gib=0.1)
    with pytest.raises(DoesNotFit, match="GPU memory is short"):
        tiny.run("rlhf", **rlhf | {"actor_model_name_or_path": tmp_path}, gpu_memory_gib=0.001)
    tiny.run("rlhf", **rlhf, host_memory_gib=0.1, skip_memory_check=True, output_dir=tmp_path / "out")
    assert len(tiny.metrics(tmp_path / "out")) == 2


def test_a_tight_budget_cuts_the_chunks_but_not_the_update_and_resuming_keeps_them(tmp_path, rlhf, actor, capsys):
    flags = rlhf | {"gradient_accumulation_steps": 4, "save_steps": 1, "resume": True}
    tiny.run("rlhf", **flags, output_dir=tmp_path / "roomy")
    tiny.run("rlhf", **flags | {"max_steps": 1}, gpu_memory_gib=0.0025, output_dir=tmp_path / "tight")
    tiny.run("rlhf", **flags, output_dir=tmp_path / "tight")
    out = capsys.readouterr().out
    roomy, tight, resumed = map(int, re.findall(r"Micro-batches: up to (\d+)", out))
    assert roomy > tight == resumed and re.search(r"planned [\d.]+ GiB, measured [\d.]+ GiB", out)
    tiny.assert_same_training(tmp_path / "roomy/actor", tmp_path / "tight/actor", actor)


def test_container_limits_are_read_in_both_cgroup_versions(tmp_path):
    for line, file in (("0::/job/step", "job/memory.max"), ("4:memory:/hidden", "memory/memory.limit_in_bytes")):
        (tmp_path / file).parent.mkdir()
        (tmp_path / "memory.max").write_text("max\n")
        (tmp_path / file).write_text("4096\n")
        (tmp_path / "own").write_text(line)
        assert container_limit(tmp_path, tmp_path / "own") == 4096


def test_too_little_disk_gets_a_warning(tmp_path, supervised, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    tiny.run("sft", **supervised, output_dir=tmp_path)
    assert any("GiB of disk" in warning for warning in log.warnings)


def test_a_scoring_pass_that_runs_out_is_halved_and_a_backward_stops_the_run(tmp_path, steady_rlhf, actor, monkeypatch):
    rlhf = steady_rlhf
    tiny.run("rlhf", **rlhf, output_dir=tmp_path / "roomy")
    call = Frozen.__call__

    def cramped(self, pack, *options):
        if len(pack.ids) > 50:
            raise torch.OutOfMemoryError
        return call(self, pack, *options)

    monkeypatch.setattr(Frozen, "__call__", cramped)
    tiny.run("rlhf", **rlhf, output_dir=tmp_path / "cramped")
    tiny.assert_same_training(tmp_path / "roomy/actor", tmp_path / "cramped/actor", actor)
    assert "ran out of memory in the reference pass" in " ".join(log.warnings)

    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trained, "backward", out_of_memory)
    with pytest.raises(RunError, match="--micro_batch_tokens 50"):
        tiny.run("rlhf", **rlhf, micro_batch_tokens=100)


@pytest.mark.parametrize(
    ("lines", "least", "most"),
    [((LLAMA_7B.format(32, 128, 8), "--actor_zero_stage 2 --offload"), 15, 35), ((LLAMA_70B,), 120, 200)],
)
def test_offloaded_plans_count_what_pinning_rounds_up(lines, least, most):
    offloaded = plan(*lines).as_json()["host_gib"]["training"]
    assert least < offloaded["pinning"] < most
    unpinned = plan(*lines, "--no_offload --no_offload_reference_model --no_offload_reward_model --skip_memory_check")
    assert "pinning" not in unpinned.as_json()["host_gib"]["training"]

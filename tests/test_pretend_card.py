"""What only the pretend card can count: kernels, waits for the card, and pinned memory. And that it notices faults."""

import gc
import json
import os
import sys
from collections import Counter
from dataclasses import replace

import agent_world
import judges
import kernel_cases
import models
import pretend_fla
import pytest
import tiny
import torch
from pretend_card import card
from two_ranks import RanksFailed, TwoRanks

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.engine.trained import Trained
from dschat.utils.model import four_bit
from dschat.utils.model.checks import flash
from dschat.utils.model.checks.training import check_training_paths
from dschat.utils.model.small_sums import kernels_pass
from dschat.utils.packing import Pack
from dschat.utils.plan.estimate import Estimator
from dschat.utils.rollout.decode_check import check_decoding
from dschat.utils.rollout.graphs import run_and_capture
from dschat.utils.rollout.sampler import Sampler
from dschat.utils.rollout.sampling import Request, Sampling
from dschat.utils.rollout.slots import Slots

pytestmark = pytest.mark.pretend
CUDA = torch.device("cuda")
SMALL = {"num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def small(store):
    return tiny.language_model(store / "small", **SMALL), tiny.reward_model(store / "small reward", **SMALL)


@pytest.fixture(scope="module")
def flags_for(small, rlhf, supervised):
    def flags(command):
        if command != "rlhf":
            return supervised | {"model_name_or_path": small[0], "dtype": "bf16", "max_steps": 1}
        paths = {"actor_model_name_or_path": small[0], "critic_model_name_or_path": small[1]}
        return rlhf | paths | {"dtype": "bf16", "max_steps": 1, "max_answer_seq_len": 4}

    return flags


def test_it_refuses_what_a_card_refuses():
    ones = torch.ones(2, device=CUDA)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        ones.numpy()
    with pytest.raises(RuntimeError, match="waits for the card"):
        run_and_capture(lambda: ones.sum().item())
    held = [ones.clone()]
    replay = run_and_capture(lambda: ones.add_(held[0]))
    replay()
    assert ones.tolist() == [3, 3]
    held.clear()
    with pytest.raises(RuntimeError, match="freed after its capture"):
        replay()


def test_the_end_of_one_graph_takes_the_workspace_of_the_others():
    matrix = torch.eye(2, device=CUDA)
    replays = [run_and_capture(lambda: matrix.copy_(matrix @ matrix)) for _ in range(3)]
    replays[2]()
    del replays[1]
    with pytest.raises(RuntimeError, match="cuBLAS workspace"):
        replays[-1]()


def test_without_triton_it_ends_the_command(tmp_path):
    (tmp_path / "triton.py").write_text("raise ModuleNotFoundError(\"No module named 'triton'\")")
    result = tiny.shell(sys.executable, "-c", "print('went on')", PYTHONPATH=f"{tmp_path}:{os.environ['PYTHONPATH']}")
    assert result.returncode == 2 and "triton" in result.stderr and not result.stdout


@pytest.mark.parametrize("family", tiny.REGISTERED)
@torch.no_grad()
def test_a_decode_step_runs_the_kernels_and_never_waits_for_the_card(tmp_path, family):
    folder = tiny.language_model(tmp_path, family, num_attention_heads=2, pad_token_id=1)
    model, sampling = models.load(folder, torch.bfloat16, CUDA), Sampling(33, (), top_k=9, top_p=0.9)
    slots = models.loaded_slots(model, models.texts((3, 9)), sampling, CUDA)
    card.counts.clear(), card.syncs.clear()
    slots.step(2)
    assert card.counts == Counter({"decode kernel": 2, "rotary kernel": 2 * model.paths.rotary_kernel})
    assert not card.syncs


def test_refill_needs_no_new_capture_and_only_a_look_waits_for_the_card(small):
    model = models.load(small[0], torch.bfloat16, CUDA)
    requests = [Request([5, 6], Sampling(24, tuple(range(30))), index) for index in range(40)]
    sampler = Sampler(model, Chunks(rollout_rows=4, prefill_tokens=1))
    card.counts.clear(), card.syncs.clear()
    answers = models.answered(sampler, requests)
    assert len({len(answer.tokens) for answer in answers}) > 8 and card.counts["flash"] > 8
    assert (card.counts["captures"], card.counts["replays"]) == (1, sampler.decode_steps - 1)
    assert card.syncs.total() <= 1 + 2 * (sampler.decode_steps // 8 + 1), (
        card.syncs
    )  # one for the capture, and two a look


def test_the_last_rows_of_a_rollout_replay_a_smaller_graph(small, monkeypatch):
    model, step, counts = models.load(small[0], torch.bfloat16, CUDA), Slots.step, set()
    monkeypatch.setattr(Slots, "step", lambda slots, count, *a, **k: counts.add(count) or step(slots, count, *a, **k))
    models.answer(model, [[5]] * 64, Sampling(128, tuple(range(20))), rollout_rows=64)
    assert {64, 32, 4} <= counts <= {64, 32, 16, 8, 4}


def test_a_step_on_the_shards_never_waits_for_the_card(flags_for, monkeypatch, capsys):
    step, waits = Slots.step, []

    def counted(slots, count, width):
        before = card.syncs.total()
        step(slots, count, width)
        waits.append(card.syncs.total() - before)

    monkeypatch.setattr(Slots, "step", counted)
    tiny.run("rlhf", **flags_for("rlhf"), actor_zero_stage=3, gather_actor="no", actor_lora_dim=2)
    assert "decodes on its shards" in capsys.readouterr().out
    assert card.held_by_nccl == 0  # which the plan does not expect
    assert waits == [0] * 4 and not [warning for warning in log.warnings if "its check" in warning]


@pytest.mark.parametrize(
    ("command", "stage", "waits"),
    [("sft", 0, 0), ("reward", 0, 0), ("dpo", 0, 0), ("rlhf", 0, 0), ("sft", 1, 0), ("sft", 2, 0), ("sft", 3, 9)],
)
def test_how_often_a_micro_batch_waits_for_the_card(flags_for, monkeypatch, command, stage, waits):
    """Those under ZeRO-3 are DeepSpeed's own, on a model of one layer."""
    backward, seen = Trained.backward, []

    def counted(model, loss, last):
        if model.role != "critic":
            seen.append(card.syncs.copy())
        backward(model, loss, last)

    monkeypatch.setattr(Trained, "backward", counted)
    tiny.run(command, **flags_for(command), micro_batch_tokens=20, zero_stage=stage or None)
    assert len(seen) > 5 and (seen[-2] - seen[-3]).total() == waits, seen[-2] - seen[-3]  # past ZeRO-3's first trace


def test_a_tree_is_one_flash_call_a_layer_and_its_kl_needs_no_wait(tmp_path, flags_for, monkeypatch):
    backward, seen = Trained.backward, []

    def counted(model, loss, last):
        seen.append((card.counts["flash"], card.syncs.total()))
        backward(model, loss, last)

    monkeypatch.setattr(Trained, "backward", counted)
    groups = {"advantage_estimator": "grpo", "samples_per_prompt": 3, "per_device_training_batch_size": 24}
    tiny.run("rlhf", **flags_for("rlhf") | groups, micro_batch_tokens=30, output_dir=tmp_path)
    assert len(seen) > 3 and (seen[-1][0] - seen[-2][0], seen[-1][1] - seen[-2][1]) == (1, 0)
    assert tiny.metrics(tmp_path, "tokens_computed")[0] < 0.7 * tiny.metrics(tmp_path, "tokens")[0]


def test_attention_dropout_stays_one_flash_call_a_layer(tmp_path, flags_for, monkeypatch, capsys):
    call, counts = Trained.__call__, []

    def counted(model, *inputs):
        before, result = card.counts["flash"], call(model, *inputs)
        counts.append((model.module.training, card.counts["flash"] - before))
        return result

    monkeypatch.setattr(Trained, "__call__", counted)
    tiny.run("sft", **flags_for("sft") | {"model_name_or_path": tiny.language_model(tmp_path, "gpt2")})
    assert set(counts) == {(False, 2), (True, 2)} and "flash attention" in capsys.readouterr().out


def test_each_broken_decode_kernel_is_rejected_and_the_right_one_accepted(small, monkeypatch):
    model = models.load(small[0], torch.bfloat16, CUDA)
    assert model.paths.decoding == "graph" and not log.warnings
    for name, kernel in kernel_cases.broken_kernels().items():
        monkeypatch.setattr("dschat.utils.model.kernels.decode_kernel.decode_attention", kernel)
        assert check_decoding(model, Sampling(4, (0,)), with_graphs=False) == "cache", name


def test_each_broken_flash_kernel_is_rejected(tmp_path, monkeypatch):
    model = models.load(tiny.language_model(tmp_path, "gpt2", **SMALL), torch.bfloat16, CUDA)
    right = flash.attend_varlen
    for name, change in {
        "a doubled scale": lambda heads: {"scale": 2 * heads.scale},
        "only the last 128 keys": lambda heads: {"window": 128},
        "no dropout": lambda heads: {"dropout": 0.0},
        "no gradient for the keys": lambda heads: {"key": heads.key.detach() + 0 * heads.key},
    }.items():
        monkeypatch.setattr(flash, "attend_varlen", lambda pack, h, c=change: right(pack, replace(h, **c(h))))
        assert check_training_paths(model, "model", with_dropout=True).packing == "each", name


@pytest.mark.parametrize("is_broken", [False, True])
def test_fla_trains_delta_nets_only_if_it_passes_its_check(tmp_path, monkeypatch, is_broken):
    calls = pretend_fla.install(monkeypatch, forgets_states=is_broken)
    model = models.load(tiny.shaped_model(tmp_path, "qwen3_5_text"), torch.bfloat16, CUDA)
    assert any("fla failed its check" in warning for warning in log.warnings) == is_broken
    calls.clear()
    model(Pack.predicting(models.texts([9]), [1], CUDA))
    assert bool(calls) != is_broken


def test_a_flash_kernel_that_aligns_its_mask_at_the_top_left_gets_no_trees(small, monkeypatch):
    model, right = models.load(small[0], torch.bfloat16, CUDA), flash.attend_tree_varlen

    def top_left(pack, tree, heads):
        ends = zip(tree.places.split(pack.lengths), tree.lengths, strict=True)
        places = torch.cat([path.roll(-own) for path, own in ends])
        return right(pack, replace(tree, places=places), heads)

    monkeypatch.setattr(flash, "attend_tree_varlen", top_left)
    paths = check_training_paths(model, "model")
    assert model.paths.prefix_trees and (paths.packing, paths.prefix_trees) == ("varlen", False)


def test_a_rounding_kernel_that_rounds_to_nearest_is_rejected_and_plain_torch_adds_the_adapters(
    tmp_path, flags_for, monkeypatch
):
    flags = flags_for("rlhf") | {"actor_lora_dim": 2, "max_steps": 2}
    card.counts.clear()
    tiny.run("rlhf", **flags, output_dir=tmp_path / "kernels")
    assert card.counts["merge kernel"] > 10 and card.counts["sum kernel"] > 10 and "rounding" not in str(log.warnings)
    monkeypatch.setattr("dschat.utils.model.kernels.rounding_kernel.add_small", torch.add)
    kernels_pass.cache_clear()
    try:
        tiny.run("rlhf", **flags, output_dir=tmp_path / "plain")
    finally:
        kernels_pass.cache_clear()
    assert "The rounding kernels failed their check" in str(log.warnings)
    tiny.assert_same_weights(tmp_path / "kernels/actor", tmp_path / "plain/actor")


def test_on_blackwell_an_expert_that_gets_no_token_gets_no_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(card, "capability", (10, 0))
    model = models.load(tiny.shaped_model(tmp_path, "qwen3_moe"), torch.bfloat16, CUDA)
    assert model.paths.grouped_experts
    gradients = models.gradients(model, model(Pack.predicting(models.texts([2]), [1], CUDA)).logprobs.sum())
    by_expert = gradients["model.model.layers.0.mlp.experts.down_proj"].flatten(1).abs().amax(1)
    assert (by_expert == 0).any() and 0 < by_expert.max() < 100

    monkeypatch.setattr("dschat.utils.model.experts._zero_for_idle_experts", lambda _, gradient: gradient)
    assert not check_training_paths(model, "model").grouped_experts


def test_experts_of_more_elements_than_int32_counts_are_quantized_in_runs(monkeypatch):
    functional = pytest.importorskip("bitsandbytes.functional")
    qwen3_5_397b = torch.nn.Parameter(torch.empty(512, 2048, 4096, device="meta"), requires_grad=False)
    with monkeypatch.context() as patch:
        patch.setattr(functional, "name2qmap", {})  # or it would keep its table of codes on the meta device for good
        four_bit.quantize(qwen3_5_397b, torch.bfloat16, torch.device("meta"))
    assert [state.shape[0] for state in qwen3_5_397b.quant_state] == [255, 255, 2]

    monkeypatch.setattr(four_bit, "MOST_ELEMENTS", 2 * 32 * 64)
    values = torch.randn(5, 32, 64, device=CUDA)
    parameter = torch.nn.Parameter(values, requires_grad=False)
    four_bit.quantize(parameter, torch.float32, CUDA)
    codes = (functional.quantize_4bit(run, compress_statistics=True, quant_type="nf4") for run in values.split(2))
    assert torch.equal(four_bit.dequantized(parameter), torch.cat([functional.dequantize_4bit(*own) for own in codes]))


@pytest.mark.xdist_group("offload")
def test_cpu_adam_gets_its_ranks_share_of_the_cores_under_torchrun(flags_for, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(12)))
    monkeypatch.setattr("psutil.cpu_count", lambda logical=True: 6 * (1 + logical))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    threads = []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)  # MKL would cap the real number at the real cores
    tiny.run("sft", **flags_for("sft"), offload=True)
    assert threads == [3]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_plan_knows_every_pinned_block(tmp_path, flags_for, monkeypatch, stage):
    blocks, planned = Estimator.pinned_blocks, []
    monkeypatch.setattr(Estimator, "pinned_blocks", lambda *given: planned.append(blocks(*given)) or planned[-1])
    monkeypatch.setattr("dschat.utils.engine.zero.GROUP_ELEMENTS", 5000)
    flags = {"zero_stage": stage, "offload": True, "offload_reference_model": True, "lora_dim": 3 * (stage > 1)}
    start = tiny.language_model(tmp_path, "llama", hidden_size=48, num_attention_heads=2)
    gc.collect(), gc.collect()  # so that no earlier run's blocks come free during this one
    card.pinned = 0
    card.idle_pinned_blocks.clear()
    tiny.run("dpo", **flags_for("dpo") | flags | {"model_name_or_path": start}, micro_batch_tokens=80)
    assert card.pinned == sum(1 << (block - 1).bit_length() for block in planned[-1]) > 1.1 * sum(planned[-1])


def test_a_judge_that_the_reward_function_loaded_is_planned(tmp_path, flags_for):
    (tmp_path / "judged.py").write_text(
        "import torch\njudge = torch.empty(2**28, device='cuda')\ndef f(answers): return [0] * len(answers)"
    )
    flags = flags_for("rlhf") | {"reward_function": f"{tmp_path}/judged.py:f", "reward_workers": 0}
    tiny.run("rlhf", **flags, output_dir=tmp_path / "out")
    for name in [name for name in sys.modules if name.endswith(".judged")]:
        del sys.modules[name].judge
    plan = json.loads((tmp_path / "out/run.json").read_text())["plan"]
    assert all(parts["already in use"] >= 1 for parts in plan["gpu_gib"].values())


def test_an_agent_trains_beside_a_local_judge_that_waits_in_host_ram(tmp_path, store, capsys):
    flags = agent_world.make(store / "agents") | {"dtype": "bf16", "max_steps": 1, "samples_per_prompt": 2}
    flags |= {"per_device_generation_batch_size": 1, "actor_lora_dim": 2, "kl_ctl": 0.1}
    tiny.run(
        "grpo", **flags, judge_model=judges.local_judge(tmp_path), offload_reward_model=True, output_dir=tmp_path / "o"
    )
    (row,) = tiny.metrics(tmp_path / "o")
    assert row["turns"] == 7 and row["logprob_gap"] < 0.1 and row["reward/judge"] > 0 and row["judge_failures"] == 0


def test_kto_and_the_answers_for_the_report_run_on_the_card(tmp_path, flags_for):
    tiny.run(
        "dpo",
        **flags_for("dpo"),
        preference_loss="kto",
        desirable_weight=1,
        sft_weight=1,
        save_rollouts=True,
        output_dir=tmp_path,
    )
    assert tiny.metrics(tmp_path, "loss") == [pytest.approx(0.5, abs=0.01)]
    assert len(json.loads((tmp_path / "run.json").read_bytes())["late_answers"]) == 6


def test_chat_keeps_cudnn_attention_off_and_answers_on_the_card(small, monkeypatch, capsys):
    torch.backends.cuda.enable_cudnn_sdp(True)
    typed = iter(["the cat", "quit"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    tiny.run("chat", path=small[0], max_new_tokens=3)
    assert "\nAssistant: " in capsys.readouterr().out and not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_whole_update_through_the_real_triton_kernels(tmp_path, flags_for, function):
    """Under the interpreter, in fp16, against the same update on the stand-ins."""
    flags = flags_for("rlhf") | {"dtype": "fp16", "actor_lora_dim": 2, "save_rollouts": True}
    flags |= {"per_device_generation_batch_size": 2, "critic_model_name_or_path": None}
    flags["reward_function"] = function("return [0.01 * n for n in range(len(answers))]")
    code = (
        "import sys, tiny, pretend_card; from dschat.utils.model.kernels import decode_kernel as kernel; "
        "kernel.BUSY_PROGRAMS = 8; "  # the interpreter takes its time over each program
        "tiny.run('rlhf', *sys.argv[1:]); print(dict(pretend_card.card.counts))"
    )
    argv = tiny.argv(**flags, output_dir=tmp_path / "real")
    result = tiny.shell(sys.executable, "-c", code, *argv, TRITON_INTERPRET="1")
    assert "Triton kernel, CUDA graphs" in result.stdout and "its check" not in result.stdout, result
    assert all(
        f"'triton {name}'" in result.stdout for name in ("_attend", "_merge", "_turn", "_add_update", "_add_small")
    ), result
    tiny.run("rlhf", **flags, output_dir=tmp_path / "plain")
    (real,), (plain,) = (tiny.metrics(tmp_path / name) for name in ("real", "plain"))
    assert real["skipped_updates"] == 0 and real["grad_norm"] == pytest.approx(plain["grad_norm"], rel=0.02)
    assert real["logprob_gap"] < 0.01
    assert (tmp_path / "real/rollouts.jsonl").read_text() == (tmp_path / "plain/rollouts.jsonl").read_text()


def test_two_ranks_train_like_one_each_on_its_own_card_and_one_outlives_the_other(tmp_path, flags_for, function):
    own_card = "import torch; assert torch.cuda.current_device() == int(os.environ['LOCAL_RANK'])"
    rlhf = flags_for("rlhf") | {"reward_function": function(f"{own_card}; return [0] * len(answers)")}
    halves = {"per_device_generation_batch_size": 4, "per_device_training_batch_size": 4, "actor_lora_dim": 2}
    sft = flags_for("sft") | {"max_steps": 2, "micro_batch_tokens": 25, "per_device_train_batch_size": 4}
    cases = {
        f"sft-{stage}-{offload}": ("sft", sft | {"zero_stage": stage, "offload": offload})
        for stage, offload in ((0, False), (1, False), (1, True), (2, False), (2, True), (3, True))
    }
    cases["rlhf"] = ("rlhf", rlhf | halves | {"actor_zero_stage": 3, "critic_zero_stage": 2, "save_steps": 1})
    cases["shards"] = ("rlhf", cases["rlhf"][1] | {"gather_actor": "no", "offload": True, "save_steps": None})
    leaves = function("os.environ['RANK'] == '1' and os.kill(os.getpid(), 9); return [0] * len(answers)", "leaves")
    pair = TwoRanks(tmp_path, TORCH_NCCL_ASYNC_ERROR_HANDLING="1")  # as torchrun sets it
    for name, (command, flags) in cases.items():
        pair.run(command, flags | {"output_dir": tmp_path / name})
    with pytest.raises(RanksFailed, match="Another rank has gone in the phase") as failure:
        pair.run(
            "rlhf", rlhf | halves | {"reward_function": leaves, "reward_workers": 0, "output_dir": tmp_path / "lost"}
        )
    assert failure.value.statuses == [1, -9]
    tiny.run("sft", **sft | {"per_device_train_batch_size": 8}, output_dir=tmp_path / "one sft")
    tiny.run("rlhf", **rlhf, actor_lora_dim=2, output_dir=tmp_path / "one rlhf")
    for name, (command, _) in cases.items():
        wanted = tiny.metrics(tmp_path / f"one {command}", "grad_norm")
        assert tiny.metrics(tmp_path / name, "grad_norm") == pytest.approx(wanted, rel=0.03), name

"""What the plan chooses where no stage or offload is given, and what it says about time."""

import json
import re

import huggingface_hub
import pytest
import tiny
from benchmark.run import ppo_flags
from benchmark.workloads import WORKLOADS, Files
from random_models import config_of
from test_plan import LLAMA_7B, OPT, POLYGLOT, STARCODER, plan

import dschat
from dschat.tools.plan import plan_for, planned
from dschat.utils.errors import UserError
from dschat.utils.model.cost import ModelCost, Text
from dschat.utils.model.rates import CARDS, Work
from dschat.utils.plan.describing import duration, verdict
from dschat.utils.plan.machine import GIB
from dschat.utils.runtime import pace

pytestmark = pytest.mark.xdist_group("plans")
QWEN3_32B = "grpo --model_name_or_path Qwen/Qwen3-32B --lora_dim 32 --gpus 8"
LLAMA_8B = "sft --model_name_or_path meta-llama/Llama-3.1-8B --per_device_train_batch_size 1"


def placement(found):
    return {role: (spec.zero_stage, spec.offload) for role, spec in found.estimator.workload.models.items()}


@pytest.mark.parametrize(
    ("line", "least_stage"),
    [
        (f"{POLYGLOT} --actor_lora_dim 128", 0),
        (OPT.format("1.3b"), 0),
        (OPT.format("13b") + " --gpus 8", 1),
        (STARCODER, 1),
        (LLAMA_7B.format(32, 128, 8) + " --host_memory_gib 128", 1),
        (LLAMA_7B.format(64, 256, 4) + " --host_memory_gib 128", 1),
        ("sft --model_name_or_path Qwen/Qwen3-8B --gpus 8", 1),
        (QWEN3_32B, 3),
    ],
    ids=["A", "B", "B on eight", "C", "D", "D on four", "8B in full", "32B"],
)
def test_the_field_cases_fit_with_no_stage_given_and_offload_nothing(line, least_stage):
    found = plan(line)
    main = found.estimator.workload.main
    assert found.fits and main.zero_stage >= least_stage and not main.offload


def test_no_given_stage_is_faster_than_the_chosen_one_by_more_than_a_tie():
    for line in (STARCODER, "sft --model_name_or_path Qwen/Qwen3-8B --gpus 8 --card 4090 --lora_dim 32"):
        given = [plan(line, f"--zero_stage {stage} --no_offload --skip_memory_check") for stage in range(4)]
        assert [placement(each)["model"] for each in given] == [(stage, False) for stage in range(4)]
        assert plan(line).listed_seconds <= 1.031 * min(each.listed_seconds for each in given if each.fullness < 0.93)


def test_offload_is_the_last_resort_and_a_given_flag_rules_it_out():
    assert placement(plan(LLAMA_8B))["model"][1]
    assert "GPU memory is short" in verdict(plan(LLAMA_8B, "--zero_stage 0 --skip_memory_check"))
    assert not plan(LLAMA_8B, "--no_offload --skip_memory_check").fits
    refused = planned(f"{LLAMA_8B} --host_memory_gib 64 --skip_memory_check".split())
    assert not refused.plan.fits and re.search(
        r"None of .*--offload would fit with 1\d\d GiB of host", refused.placement
    )


def test_a_run_that_crawls_is_told_what_would_be_faster():
    assert plan(OPT.format("1.3b")).slowdown == 1
    unsharded = plan(QWEN3_32B, "--zero_stage 0")
    assert unsharded.fits and unsharded.slowdown > 2
    assert re.match(r"--actor_zero_stage 3 \(.*does not change what is learned", unsharded.advice[0])


@pytest.mark.parametrize(("name", "measured_s"), [("P", 9.2), ("L", 6.4)])
def test_with_the_h200s_rates_it_comes_near_the_times_that_were_measured_there(tmp_path, name, measured_s):
    workload = WORKLOADS[name]
    for shape in (workload.actor, workload.critic):  # the measured runs had one tokenizer for both models
        config_of(shape).save_pretrained(tmp_path / shape)
        tiny.tokenizer().save_pretrained(tmp_path / shape)
    files = Files(str(tmp_path / workload.actor), str(tmp_path / workload.critic), "absent.jsonl")
    found = plan_for(["rlhf", *ppo_flags(workload, files).split(), "--card", "H200", "--gpu_memory_gib", "79"])
    assert "critic" in placement(found)
    assert found.as_json()["seconds_per_update"] == pytest.approx(measured_s, rel=0.25)


def test_the_work_of_a_pass_is_what_one_counts_by_hand():
    cost = ModelCost(
        dense=1000, head=100, adapters=10, trained=10, attention_flops={0: 8, 4: 2}, cache_bytes={0: 6, 4: 3}
    )
    text = Text(tokens=50, read=20, span=10)
    assert cost.forward(text).flops == 2 * (1010 * 50 + 100 * 20)
    assert cost.forward(text).attention_flops == 50 * (8 * 10 + 2 * 4)
    assert cost.training(text).flops == 2 * cost.forward(text).flops + 2 * 10 * 50
    assert cost.decode_step(rows=3, mean_length=10).bytes == 2 * 1100 + 3 * (6 * 10 + 3 * 4)
    assert CARDS["H200"].seconds(Work(flops=677e12, bytes=8.5e12, launches=1)) == pytest.approx(3)


@pytest.mark.parametrize(
    ("flags", "tokens", "host_gib"),
    [
        ("--lora_dim 32 --load_in_4bit", 350_000, 100),
        ("--lora_dim 32 --load_in_4bit --gpu_memory_gib 23", 80_000, 30),
        ("--offload", 500_000, 340),
    ],
)
def test_long_rows_fit_with_the_host_ram_that_their_inputs_take(flags, tokens, host_gib):
    found = plan_for([*f"{LLAMA_8B} {flags} --max_seq_len {tokens}".split(), "--rope_scaling", '{"factor": 32}'])
    assert found.fits and found.chunks.offload_inputs and found.chunks.tile_tokens
    assert 32 * tokens * 4096 * 2 < found.host_peak < host_gib * GIB
    short = plan(LLAMA_8B, flags, "--max_seq_len 8192").chunks
    assert not short.offload_inputs and not short.tile_tokens


def test_the_longest_row_fits_and_a_longer_one_does_not(capsys):
    line = f"{LLAMA_8B} --lora_dim 32 --card 4090 --host_memory_gib 32 --skip_memory_check"
    tiny.run("plan", *line.split(), json=True)
    tokens = json.loads(capsys.readouterr().out)["longest_tokens"]
    assert [plan_for(f"{line} --max_seq_len {n}".split()).fits for n in (tokens, tokens * 9 // 8)] == [True, False]


def test_the_longest_row_is_no_shorter_than_one_that_fits(capsys):
    tiny.run("plan", *f"{LLAMA_8B} --max_seq_len 130000 --lora_dim 32 --load_in_4bit --card 4090".split(), json=True)
    found = json.loads(capsys.readouterr().out)
    assert found["fits"] and found["longest_tokens"] >= 130_000


def test_advice_under_a_command_has_the_figures_that_pasting_it_gives_and_no_twins():
    crawling = plan_for(LLAMA_8B.split())
    pasted = [plan_for([*LLAMA_8B.split(), *advice.partition(" (")[0].split()]) for advice in crawling.advice]
    figures = [f"({each.gpu_peak / GIB:.1f} GiB per GPU, {each.host_peak / GIB:.1f} GiB of host" for each in pasted]
    assert len(set(figures)) == len(figures) > 1
    assert all(figure in advice for figure, advice in zip(figures, crawling.advice, strict=True))


def test_a_plan_with_no_reward_says_that_it_counts_no_critic():
    assert "no reward model or critic" in str(plan_for(QWEN3_32B.split()).estimator.notes)
    assert "no reward model or critic" not in str(plan(OPT.format("1.3b")).estimator.notes)


def test_a_built_in_shape_reads_data_with_a_cached_tokenizer_or_says_why_not(tmp_path, supervised, monkeypatch, capsys):
    def planned_on(data):
        flags = {"data_path": data, "data_output_path": tmp_path / "tokens", "json": True}
        tiny.run("plan", "sft", model_name_or_path="facebook/opt-350m", **flags)
        printed = capsys.readouterr()
        return json.loads(printed.out)["updates"], printed.err

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    updates, said = planned_on(supervised["data_path"])
    assert updates is None and "tokenizer is not on this machine" in said

    cached = tmp_path / "models--facebook--opt-350m"
    tiny.tokenizer().save_pretrained(cached / "snapshots" / ("0" * 40))
    config_of("facebook/opt-350m").save_pretrained(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    assert planned_on(supervised["data_path"])[0] > 0
    updates, said = planned_on("nosuch.jsonl")
    assert updates is None and "nosuch.jsonl is no file or folder here" in said


def test_a_plan_reads_local_data_and_foresees_the_runs_length(tmp_path, supervised, capsys):
    flags = supervised | {"max_steps": None, "max_seq_len": None, "num_train_epochs": 2}
    tiny.run("plan", "sft", **flags, cpu=True, json=True)
    foreseen = json.loads(capsys.readouterr().out)
    tiny.run("sft", **flags, output_dir=tmp_path)
    run = json.loads((tmp_path / "run.json").read_text())
    assert foreseen["updates"] == run["updates"] and foreseen["chunks"] == run["plan"]["chunks"]
    assert 3600 * foreseen["hours"] == pytest.approx(run["updates"] * sum(run["planned_seconds_by_phase"].values()))
    lines = re.findall(r"^Update .*", capsys.readouterr().out, re.M)
    assert [line.endswith(" left") for line in lines] == [True] * (run["updates"] - 1) + [False]


def test_the_time_left_leaves_out_the_warm_up_and_what_an_earlier_start_did(monkeypatch):
    monkeypatch.setattr(pace.time, "monotonic", iter([0, 100, 110, 130]).__next__)
    resumed = pace.Pace(done=50, total=60)
    assert [resumed.time_left(done) for done in (51, 52, 53)] == [", 15 min left", ", 80 s left", ", 105 s left"]
    assert [duration(seconds) for seconds in (0.0123, 7300, 200_000)] == ["0.012 s", "2.0 h", "2.3 days"]


def test_gpus_is_refused_from_python_and_against_a_launcher(supervised, monkeypatch):
    with pytest.raises(UserError, match="only for a command"):
        dschat.train("sft", **supervised, gpus=2)
    monkeypatch.setenv("LOCAL_SIZE", "1")
    with pytest.raises(UserError, match="--gpus is 2, but the launcher has started 1"):
        tiny.run("sft", **supervised, gpus=2)

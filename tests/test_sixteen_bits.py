"""Whole runs in 16 bits, with few flags: they learn as in fp32, and no update is lost or counted wrongly."""

import json
import math
import shutil
from statistics import fmean

import pytest
import rank_worker
import tiny
import torch
from pretend_card import card
from transformers import AutoModelForCausalLM

from dschat.recipes import RECIPES
from dschat.step3_rlhf_finetuning.losses import TokenBatch, actor_loss
from dschat.utils.errors import RunError, UserError
from dschat.utils.rollout.sampling import Sampling


@pytest.mark.parametrize("tuning", [{"actor_lora_dim": 8, "actor_lora_learning_rate": 4e-5}, {"learning_rate": 2e-6}])
def test_grpo_at_a_low_rate_teaches_the_saved_model_as_much_in_bf16_as_in_fp32(tmp_path, common, function, tuning):
    """No weight moves by a tenth of the step of a typical one."""
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
    start = tiny.language_model(tmp_path / "start", "llama", dtype=torch.bfloat16, **shape)
    tokenizer = tiny.tokenizer()
    is_rewarded = torch.tensor([token < len(tokenizer) and tokenizer.decode(token).isalpha() for token in range(304)])
    flags = common | tuning | {"model_name_or_path": start, "max_steps": 4, "max_answer_seq_len": 1}
    flags |= {"data_path": tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "the cat"}]), "max_prompt_seq_len": 8}
    flags |= {"reward_function": function("return [float(a.isalpha()) for a in answers]"), "reward_workers": 0}

    def chance_of_reward(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits = model(**tokenizer("the cat", return_tensors="pt")).logits[0, -1].detach()
        return float(logits.softmax(0)[is_rewarded].sum())

    def gain(dtype, seed):
        tiny.run("grpo", **flags | {"dtype": dtype}, seed=seed, output_dir=tmp_path / f"{dtype} {seed}")
        return chance_of_reward(tmp_path / f"{dtype} {seed}/actor") - chance_of_reward(start)

    in_bf16, in_fp32 = (fmean(gain(dtype, seed) for seed in range(3)) for dtype in ("bf16", "fp32"))
    assert in_fp32 > 0 and in_bf16 == pytest.approx(in_fp32, rel=0.2)


def grpo_config(*flags):
    return RECIPES["grpo"][0].parse(["--model_name_or_path=m", "--data_path=d", "--reward_function=f.py:f", *flags])


def test_the_weight_for_the_samplers_gap_is_on_in_16_bits_unless_the_draw_is_certain():
    def cap(*flags):
        return grpo_config(*flags).weight_cap

    assert [cap("--dtype=bf16"), cap("--dtype=fp16", "--top_p=0.9"), cap("--dtype=fp32")] == [2, 2, 0]
    assert [cap("--dtype=bf16", "--sampler_weight_cap=0"), cap("--dtype=fp32", "--sampler_weight_cap=3")] == [0, 3]
    assert cap("--dtype=bf16", "--top_k=1") == 0
    assert cap("--dtype=bf16", "--greedy", "--advantage_estimator=gae", "--samples_per_prompt=1") == 0
    with pytest.raises(UserError, match="at least 1, or 0"):
        cap("--sampler_weight_cap=0.5")


@pytest.mark.parametrize(("flags", "tokens_kept"), [({}, 4), ({"top_k": 2}, 2), ({"top_p": 0.8}, 3)], ids=str)
def test_the_weighted_draws_of_a_sampler_that_errs_are_the_trainers_over_the_tokens_that_are_kept(flags, tokens_kept):
    trainer, sampler = torch.tensor([0.5, 0.25, 0.15, 0.1]), torch.tensor([0.45, 0.3, 0.17, 0.08])
    uniforms = torch.arange(0.5, 10_000)[:, None] / 10_000
    tokens, logprobs = Sampling(1, (), **flags).draw(sampler.log().expand(len(uniforms), 4), uniforms, 4)
    old, ones = trainer.log()[tokens[:, 0]], torch.ones(len(uniforms))
    batch = TokenBatch([len(old)], old, ones, None, old, None, old, logprobs[:, 0], ones, ones)
    weights = -actor_loss(batch, grpo_config("--dtype=bf16", *tiny.argv(**flags))).terms
    wanted = trainer[:tokens_kept] / trainer[:tokens_kept].sum()
    torch.testing.assert_close(tokens[:, 0].bincount(weights) / weights.sum(), wanted, atol=1e-3, rtol=0)
    assert weights.mean() == pytest.approx(1, abs=0.03)  # what is cut off is no gap


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_gradient_whose_norm_overflows_is_a_skipped_update(tmp_path, rlhf, function, dtype):
    flags = rlhf | {"advantage_estimator": "rloo", "samples_per_prompt": 2, "per_device_training_batch_size": 16}
    flags |= {"critic_model_name_or_path": None, "dtype": dtype, "max_steps": 3}
    once = function("return [n * (1e30 if len(calls) == 2 else 1) for n in range(len(answers))]")
    tiny.run("rlhf", **flags, reward_function=once, output_dir=tmp_path / "once")
    assert tiny.metrics(tmp_path / "once", "skipped_updates") == [0, 1, 1]
    always = function("return [n * 1e30 for n in range(len(answers))]", "always")
    with pytest.raises(RunError, match="All 3 updates were skipped.*huge rewards"):
        tiny.run("rlhf", **flags, reward_function=always, output_dir=tmp_path / "always")


@pytest.fixture
def alike_rows(tmp_path, supervised):
    """Every micro-batch has the same gradient, so their sum is known."""
    start = tiny.language_model(tmp_path / "start", "llama", num_hidden_layers=1)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "the", "chosen": " cat"}])
    flags = supervised | {"model_name_or_path": start, "data_path": rows, "data_split": "1,0,0", "max_steps": 1}

    def run(name, **changes):
        tiny.run("sft", **flags | {"max_seq_len": 8, "micro_batch_tokens": 1} | changes, output_dir=tmp_path / name)
        return tiny.metrics(tmp_path / name)[-1]

    return run


def test_very_many_micro_batches_are_summed_in_fp32(alike_rows):
    one, many = (alike_rows(str(rows), dtype="bf16", per_device_train_batch_size=rows) for rows in (1, 512))
    assert many["grad_norm"] == pytest.approx(one["grad_norm"], rel=0.005)


def test_an_update_that_overflows_in_fp16_is_repeated_even_if_only_its_sum_overflows(alike_rows):
    """At the first scale, each of the 32 micro-batches has a finite gradient."""
    with rank_worker.allow_fp16():
        found = alike_rows("fp16", dtype="fp16", per_device_train_batch_size=32)
    wanted = alike_rows("fp32", per_device_train_batch_size=1)
    assert found["skipped_updates"] == 0 and found["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=0.02)
    assert found["eval_loss"] == pytest.approx(wanted["eval_loss"], abs=0.01)


def like_pythia(model):
    """Its queries and keys have a large part in common, which changes no attention unless it is rounded."""
    for layer in model.base_model.layers:
        layer.attention.query_key_value.bias.view(2, 3, 16)[:, :2, 8:] = 20


def saved_type(folder):
    return json.loads((folder / "config.json").read_text())["dtype"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stored", "edit", "flags", "wanted"),
    [
        (torch.float16, like_pythia, {}, "float16"),
        (torch.float16, like_pythia, {"dtype": "bf16"}, "bfloat16"),
        (torch.float16, None, {}, "bfloat16"),
        (torch.bfloat16, like_pythia, {}, "bfloat16"),
    ],
)
def test_auto_is_fp16_only_for_a_model_that_is_stored_so_and_loses_much_in_bf16(
    tmp_path, supervised, stored, edit, flags, wanted
):
    start = tiny.language_model(tmp_path / "start", dtype=stored, edit=edit, num_attention_heads=2)
    tiny.run("sft", **supervised | {"model_name_or_path": start, "dtype": None} | flags, output_dir=tmp_path / "out")
    assert saved_type(tmp_path / "out") == wanted and tiny.metrics(tmp_path / "out", "skipped_updates") == [0, 0]


@pytest.mark.gpu
def test_each_model_of_a_run_gets_its_own_type_and_keeps_it_through_a_resume_and_an_export(tmp_path, rlhf, monkeypatch):
    start = tiny.language_model(tmp_path / "start", dtype=torch.float16, edit=like_pythia, num_attention_heads=2)
    flags = rlhf | {"actor_model_name_or_path": start, "dtype": None, "max_answer_seq_len": 3, "actor_lora_dim": 2}
    flags |= {"critic_model_name_or_path": tiny.reward_model(tmp_path / "reward", num_attention_heads=2)}
    flags |= {"save_steps": 1, "resume": True, "output_dir": tmp_path / "out"}
    tiny.run("rlhf", **flags)
    unbroken = shutil.move(tmp_path / "out/actor", tmp_path / "unbroken")
    shutil.rmtree(tmp_path / "out/checkpoints/step-2")
    monkeypatch.setattr("dschat.utils.model.precision.MOST_DRIFT", math.inf)  # as another card might measure
    tiny.run("rlhf", **flags)
    tiny.run("export", tmp_path / "out", output_dir=tmp_path / "exported")
    for folder in (tmp_path / "out", tmp_path / "exported"):
        assert [saved_type(folder / role) for role in ("actor", "critic")] == ["float16", "bfloat16"]
        tiny.assert_same_weights(folder / "actor", unbroken, tolerance=0 if card.is_installed else 1e-2)


@pytest.mark.gpu
@pytest.mark.xdist_group("offload")
@pytest.mark.parametrize("flags", [{}, {"zero_stage": 2, "offload": True}, {"zero_stage": 3, "offload": True}], ids=str)
def test_at_a_rate_of_0_no_bit_of_a_weight_changes(tmp_path, supervised, flags):
    """The masters are dithered, which an optimizer that cut their bits off would show."""
    start = tiny.language_model(tmp_path / "start", dtype=torch.bfloat16, num_attention_heads=2)
    flags = supervised | flags | {"model_name_or_path": start, "dtype": "bf16", "learning_rate": 0}
    tiny.run("sft", **flags, output_dir=tmp_path / "out")
    tiny.assert_same_weights(start, tmp_path / "out")

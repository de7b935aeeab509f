"""Rows that are too long for the plain way: tiles, inputs in host RAM, prefill in pieces, and stretched positions."""

import gc
import json

import models
import pytest
import tiny
import torch
from pretend_card import card
from transformers import AutoModelForCausalLM, AutoTokenizer

from dschat.utils.errors import UserError
from dschat.utils.model import logprobs
from dschat.utils.packing import Pack
from dschat.utils.rollout import prefill_passes
from dschat.utils.rollout.sampling import Sampling
from dschat.utils.runtime.run import Run

FAMILIES = ["qwen3", "qwen3_moe", "gpt_oss", "qwen3_5", "gemma4_text+shared_kv"]
LONG_TEXT = "the cat " * 12 + "sat on a mat"
LEAN = {"offload_inputs": True, "tile_tokens": 5}


@pytest.mark.parametrize("family", FAMILIES)
def test_tiles_and_offloaded_inputs_give_the_gradients_of_plain_transformers(tmp_path, family):
    folder = tiny.shaped_model(tmp_path, family)
    model, plain = models.load(folder), models.load(folder)
    model.recompute(99, offload_inputs=True)
    sizes = []
    for block in model.tile(7):
        next(block.children()).register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].shape[-2]))
    texts = models.texts([40, 23])
    texts[1][:15] = texts[0][:15]
    found = models.gradients(model, model(Pack.predicting(texts, [1, 1], tiny.CPU)).logprobs.sum())
    wanted = models.gradients(plain, sum(models.plain_logprobs(plain.model, text).sum() for text in texts))
    assert max(sizes) == 7
    for name, gradient in wanted.items():
        assert (found[name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-5, name


@pytest.mark.parametrize("changes", [{}, {"load_in_4bit": True}], ids=["bf16", "4 bits"])
def test_adapters_learn_the_same_in_tiles(tmp_path, supervised, changes):
    start = tiny.language_model(tmp_path / "start", "llama", hidden_size=64, intermediate_size=128)
    flags = supervised | changes | {"model_name_or_path": start, "lora_dim": 4, "dtype": "bf16"}
    tiny.run("dpo", **flags, output_dir=tmp_path / "plain")
    tiny.run("dpo", **flags | LEAN, output_dir=tmp_path / "lean")
    plain, lean = (tiny.metrics(tmp_path / name, "grad_norm") for name in ("plain", "lean"))
    assert lean == pytest.approx(plain, rel=0.05)
    chunks = json.loads((tmp_path / "lean/run.json").read_text())["plan"]["chunks"]
    assert (chunks["tile_tokens"], chunks["offload_inputs"], chunks["recompute_layers"]) == (5, True, {"model": 2})


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_that_are_prefilled_in_pieces_get_the_same_answers(tmp_path, monkeypatch, family):
    model = models.load(tiny.shaped_model(tmp_path, family))
    prompts = models.texts([100, 75, 9, 41])
    prompts[1][:70] = prompts[0][:70]

    def answers(**chunks):
        groups = models.sampler(model, **chunks).sample(prompts, Sampling(6, (0,)), group_size=2)
        return [answer for group in groups for answer in group]

    whole = answers()
    monkeypatch.setattr(prefill_passes, "LEAST_PIECE_TOKENS", 1)
    run_backbone, sizes = model.run_backbone, []
    monkeypatch.setattr(model, "run_backbone", lambda ids, *a: sizes.append(len(ids)) or run_backbone(ids, *a))
    for piece, slots in ((13, 8), (40, 3)):
        sizes.clear()
        in_pieces = answers(prefill_tokens=piece, rollout_rows=slots)
        assert [answer.tokens for answer in in_pieces] == [answer.tokens for answer in whole] and max(sizes) <= piece
        for ours, theirs in zip(in_pieces, whole, strict=True):
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.fixture
def short_model(tmp_path):
    return tiny.language_model(tmp_path / "short", "llama", max_position_embeddings=16)


@pytest.fixture
def long_flags(tmp_path, short_model):
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"text": LONG_TEXT}] * 4)
    flags = {"model_name_or_path": short_model, "data_path": data, "eval_data_path": data, "loss_on": "all"}
    return flags | {"max_steps": 2, "data_output_path": tmp_path / "cache", "learning_rate": 1e-2, "max_seq_len": 64}


@pytest.mark.parametrize(
    ("scaling", "lora_dim"),
    [('{"factor": 4}', 0), ('{"type": "linear", "factor": 4}', 2), ('{"rope_type": "llama3", "factor": 4}', 0)],
)
def test_scaled_positions_are_trained_with_and_saved(tmp_path, long_flags, scaling, lora_dim):
    tiny.run("sft", **long_flags, rope_scaling=scaling, lora_dim=lora_dim, output_dir=tmp_path / "out")
    last = tiny.metrics(tmp_path / "out")[-1]
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (saved.config.max_position_embeddings, saved.config.rope_parameters["factor"]) == (64, 4)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 64
    text = [*tiny.tokenizer()(LONG_TEXT).input_ids, 0]
    assert len(text) > 16
    assert -models.plain_logprobs(saved, text).mean().item() == pytest.approx(last["eval_loss"], abs=1e-4)

    later = {"model_name_or_path": tmp_path / "out" / ("adapter" if lora_dim else ""), "lora_dim": lora_dim or None}
    tiny.run("sft", **long_flags | later, output_dir=tmp_path / "later")
    assert tiny.metrics(tmp_path / "later")[0]["start_eval_loss"] == pytest.approx(last["eval_loss"], abs=1e-4)


def test_the_error_for_too_great_a_length_names_a_scaling_that_works(tmp_path, long_flags):
    with pytest.raises(UserError, match="has 16 positions.*--rope_scaling '") as refusal:
        tiny.run("sft", **long_flags | {"max_seq_len": 50})
    scaling = str(refusal.value).split("'")[-2]
    tiny.run("sft", **long_flags | {"max_seq_len": 50}, rope_scaling=scaling, output_dir=tmp_path / "out")
    with pytest.raises(UserError, match="--rope_scaling was"):
        tiny.run("sft", resume=True, max_steps=3, rope_scaling='{"factor": 8}', output_dir=tmp_path / "out")


def test_an_actor_with_scaled_positions_samples_what_it_trains_on(tmp_path, rlhf, short_model, function):
    flags = {"actor_model_name_or_path": short_model, "critic_model_name_or_path": None, "max_answer_seq_len": 30}
    flags |= {"reward_function": function("return list(map(len, answers))"), "max_steps": 1}
    tiny.run("rlhf", **rlhf | flags, rope_scaling='{"factor": 8}', output_dir=tmp_path / "out")
    (metrics,) = tiny.metrics(tmp_path / "out")
    assert metrics["answer_len"] > 16 and metrics["logprob_gap"] < 1e-4 and abs(metrics["kl"]) < 1e-4


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ("4", "takes a JSON object"),
        ("{'factor': 4}", "takes a JSON object"),
        ('{"factor": 0.5}', "1 or more for factor"),
        ('{"factor": NaN}', "1 or more for factor"),
        ('{"factor": 4, "rope_type": "dynamic"}', "rope_type of yarn"),
        ('{"factor": 4, "facter": 2}', "no setting 'facter'"),
    ],
)
def test_a_bad_scaling_is_refused(long_flags, scaling, message):
    with pytest.raises(UserError, match=message):
        tiny.run("sft", **long_flags, rope_scaling=scaling)


def test_a_factor_below_the_models_own_is_refused():
    with pytest.raises(UserError, match="scaled by 8 already"):
        tiny.run("plan", "sft", model_name_or_path="meta-llama/Llama-3.1-8B", rope_scaling='{"factor": 4}')


def test_a_model_with_learned_positions_cannot_be_scaled(tmp_path, long_flags):
    flags = long_flags | {"model_name_or_path": tiny.language_model(tmp_path / "gpt2", "gpt2")}
    with pytest.raises(UserError, match="it has no rotary positions"):
        tiny.run("sft", **flags, rope_scaling='{"factor": 4}')


@pytest.mark.pretend
def test_on_a_card_a_long_row_takes_half_the_memory_as_planned_and_never_waits(tmp_path, monkeypatch):
    """Llama-3.1-8B's proportions at a 128th of its width. The start-up check and the logits would dwarf that."""
    begin_update = Run._begin_update
    monkeypatch.setattr(Run, "_begin_update", lambda run: torch.cuda.reset_peak_memory_stats() or begin_update(run))
    monkeypatch.setattr(logprobs, "CUDA_SLICE_LOGITS", 2**12)
    shape = {"hidden_size": 32, "intermediate_size": 112, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape |= {"head_dim": 16, "num_hidden_layers": 24, "max_position_embeddings": 4096}
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"text": LONG_TEXT * 100}] * 2)
    flags = {"model_name_or_path": tiny.language_model(tmp_path / "start", "llama", **shape), "data_path": data}
    flags |= {"hold_out": "none", "max_seq_len": 1024, "long_rows": "cut", "loss_on": "all", "lora_dim": 1}
    flags |= {"per_device_train_batch_size": 1, "max_steps": 1, "dtype": "bf16", "recompute_layers": 24}

    def peak_and_waits(name, **more):
        gc.collect(), gc.collect()
        before = card.syncs.total()
        tiny.run("sft", **flags, **more, output_dir=tmp_path / name)
        memory = json.loads((tmp_path / name / "run.json").read_text())["memory"]
        assert memory["planned_gib"] == pytest.approx(memory["measured_gib"], rel=0.1), name
        return memory["measured_gib"], card.syncs.total() - before

    plain_peak, plain_waits = peak_and_waits("plain")
    lean_peak, lean_waits = peak_and_waits("lean", offload_inputs=True, tile_tokens=128)
    assert lean_peak <= plain_peak / 2 and lean_waits <= plain_waits

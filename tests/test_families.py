"""Every shape in tiny-families.json, against plain transformers and peft in the class that it is published in."""

import gc
import json
import shutil
from dataclasses import replace
from pathlib import Path

import models
import pytest
import tiny
import torch
from family_table import family_row
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.model.checks import probes, training
from dschat.utils.model.families import FAMILIES, text_config
from dschat.utils.model.files.saving import ModelWriter
from dschat.utils.model.packed import Paths
from dschat.utils.packing import Pack
from dschat.utils.rollout.sampling import Sampling

LONG, SHORT, OTHER = models.texts((90, 7, 20))


def stock(name, folder):
    return tiny.published_class(name).from_pretrained(folder)


def greedy(model, prompt, count):
    """With no cache, which transformers 5.17 gets wrong where a rope switches."""
    ids, settings = torch.tensor([prompt]), {"do_sample": False, "eos_token_id": None, "max_new_tokens": count}
    settings |= {"use_cache": False} if "longrope" in str(model.config) else {}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", tiny.SHAPES)
def test_logprobs_gradients_and_greedy_answers_are_transformers_own(tmp_path, name):
    model, plain = models.load(tiny.shaped_model(tmp_path, name)), stock(name, tmp_path)
    is_fast = name not in tiny.PLAIN_SHAPES
    assert model.paths.sliced_head and not log.warnings
    assert model.paths.prefix_trees == (model.paths.decoding == "cache") == is_fast
    assert family_row(name, model) in (tiny.ROOT / "docs/families.md").read_text()
    assert is_fast or text_config(plain.config).model_type not in FAMILIES
    texts = [LONG, LONG[:30] + SHORT, LONG[:66] + OTHER, SHORT, SHORT[:2], LONG[:1] + OTHER]
    model.recompute(3)
    found = model(Pack.predicting(texts, [1] * len(texts), tiny.CPU)).logprobs
    wanted = torch.cat([models.plain_logprobs(plain, text) for text in texts])
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)
    theirs = models.gradients(plain, wanted.sum(), like=model.model)
    for key, ours in models.gradients(model.model, found.sum()).items():
        assert (ours - theirs[key]).norm() < 3e-3 * theirs[key].norm() + 1e-5, key

    prompts = [OTHER, OTHER, SHORT[:1], LONG[:40]]
    answers = models.answer(model, prompts, Sampling(10, (), greedy=True), rollout_rows=3)
    assert [answer.tokens for answer in answers[1:]] == [greedy(plain, prompt, 10) for prompt in prompts[1:]]


# One shape for each way to train, to store or to load a model. The test above has every shape.
MECHANISMS = {
    "qwen3_5_moe": "a tower, recurrent states, and fused experts that are stored one by one",
    "gemma4_text+shared_kv": "sliding windows, shared keys, capped logits, and embeddings for each layer",
    "gemma3": "a tower, and weights that transformers renames as it loads them",
    "gpt_oss": "sinks, and transposed experts with biases",
    "mixtral": "experts that are stored under other names",
    "deepseek_v3": "stored buffers, and an unregistered family on the fast path",
    "phi3+longrope": "a rope switch",
    "granitemoehybrid": "the plain path with a state of its own, and scaled logits",
    "bloom": "the plain path with layers that have other names",
}


@pytest.mark.parametrize("name", MECHANISMS)
def test_four_steps_train_and_what_they_save_gives_the_trained_logits(tmp_path, supervised, rlhf, monkeypatch, name):
    save, trained = ModelWriter.save, {}

    def note(writer, folder, *arguments, **options):
        writer.model.vocabulary = None  # step 3 leaves out the ids that are no token
        with torch.no_grad():
            output = writer.model.eval()(Pack.predicting([OTHER], [1], tiny.CPU))
        trained[folder.name] = getattr(output, "logprobs", output)
        save(writer, folder, *arguments, **options)

    monkeypatch.setattr(ModelWriter, "save", note)
    start, sft, reward, dpo = tiny.shaped_model(tmp_path / "start", name), *(tmp_path / n for n in ("sft", "rm", "dpo"))
    flags = supervised | {"learning_rate": 0.02, "lora_learning_rate": 0.02, "per_device_train_batch_size": 4}
    flags |= {"max_steps": 1, "eval_data_path": tiny.write_jsonl(tmp_path / "one.jsonl", tiny.pairs(1))}
    tiny.run("sft", **flags | {"model_name_or_path": start}, lora_dim=2, output_dir=sft)
    tiny.run("reward", **flags | {"model_name_or_path": sft}, output_dir=reward)
    tiny.run("dpo", **flags | {"model_name_or_path": sft / "adapter"}, lora_dim=2, output_dir=dpo)
    own = {"actor_model_name_or_path": dpo, "critic_model_name_or_path": reward, "actor_learning_rate": 0.02}
    tiny.run("rlhf", **rlhf | own | {"max_steps": 1, "max_answer_seq_len": 4}, output_dir=tmp_path / "ppo")

    (first,) = tiny.metrics(tmp_path / "ppo")
    assert abs(first["kl"]) < 1e-4 and first["logprob_gap"] < 1e-3 and first["grad_norm"] > 0
    assert not [warning for warning in log.warnings if "check" in warning]
    assert tiny.weights(tmp_path / "ppo/actor").keys() == tiny.weights(start).keys()
    assert not any(torch.allclose(trained[a], trained[b], atol=5e-3) for a, b in (("sft", "dpo"), ("dpo", "actor")))
    loaded = {"sft": stock(name, sft), "actor": stock(name, tmp_path / "ppo/actor")}
    loaded["dpo"] = PeftModel.from_pretrained(stock(name, start), dpo / "adapter")
    for step, model in loaded.items():
        torch.testing.assert_close(models.plain_logprobs(model, OTHER), trained[step], atol=1e-3, rtol=0, msg=step)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_tower_is_no_part_of_the_run_and_is_saved_as_it_came(tmp_path, supervised, capsys, name):
    start = Path(tiny.shaped_model(tmp_path / "start", name))
    (start / "preprocessor_config.json").write_text('{"size": 8}')
    if name == "qwen3_5":
        tiny.save_weights(start, tiny.weights(start) | {"mtp.fc.weight": torch.randn(4, 4)})
    assert not [key for key in models.load(start).state_dict() if "vis" in key or "multi_modal" in key]
    flags = supervised | {"model_name_or_path": start, "weight_decay": 0.1, "zero_stage": 3}
    tiny.run("sft", **flags, output_dir=tmp_path / "sft")
    before, after = tiny.weights(start), tiny.weights(tmp_path / "sft")
    assert before.keys() == after.keys() and (tmp_path / "sft/preprocessor_config.json").read_text() == '{"size": 8}'
    assert all(torch.equal(before[key], after[key]) != ("language_model" in key or "lm_head" in key) for key in before)

    tiny.run("reward", **flags, output_dir=tmp_path / "reward")
    tiny.run("export", tmp_path / "reward", as_classifier=True, output_dir=tmp_path / "classifier")
    classifier, report = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "classifier", output_loading_info=True
    )
    (score,) = tiny.scores(capsys, tmp_path / "reward", ["the cat is red"])
    assert not report["missing_keys"]
    assert classifier(**tiny.tokenizer()("the cat is red", return_tensors="pt")).logits.item() == pytest.approx(
        score, abs=1e-3
    )


@pytest.mark.parametrize(
    ("family", "changes", "scale", "cap"),
    [
        ("cohere", {"logit_scale": 0.3}, 0.3, 0),
        ("minicpm3", {"dim_model_base": 8, "q_lora_rank": 8, "kv_lora_rank": 8, "num_key_value_heads": 4}, 0.25, 0),
        ("gemma3_text", {"final_logit_softcapping": 300.0, "head_dim": 8}, 1, 300),
    ],
)
def test_a_scale_or_cap_on_the_logits_is_measured_even_in_16_bits(tmp_path, family, changes, scale, cap):
    paths = models.load(tiny.language_model(tmp_path, family, intermediate_size=32, **changes), torch.bfloat16).paths
    assert paths.prefix_trees and (paths.logit_scale, paths.logit_cap) == pytest.approx((scale, cap), rel=1e-3)


def test_any_other_change_to_the_logits_takes_the_plain_path(actor):
    model = models.load(actor)
    model.model.register_forward_hook(lambda *call: replace(call[2], logits=call[2].logits.clamp(-50, 50)))
    assert not training.check_training_paths(model, "actor").sliced_head and "more than a scale" in log.warnings[0]


@pytest.mark.parametrize("name", ["gemma4", "deepseek_v3"])
def test_stored_buffers_and_towers_do_not_keep_the_file_mapped(tmp_path, name):
    model = models.load(tiny.shaped_model(tmp_path, name))
    gc.collect()
    assert list(model.buffers()) and str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_model_that_sees_later_tokens_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match=r"\(gemma3_text\) lets a token see those after it"):
        models.load(tiny.shaped_model(tmp_path, "gemma3_text", use_bidirectional_attention=True))


def test_the_check_reaches_the_first_global_layer_and_goes_past_the_window(tmp_path, monkeypatch):
    kinds = ["sliding_attention"] * 4 + ["full_attention"] * 2
    folder = tiny.shaped_model(tmp_path, "gemma3", num_hidden_layers=6, layer_types=kinds, sliding_window=48)
    model = models.load(folder)
    short = training.short_copy(model, torch.float32, tiny.CPU)
    assert [heads.window for heads in probes.probe_heads(short, 3)] == [48, 0] and len(short.backbone.layers) == 5
    short.backbone.layers[3].self_attn.sliding_window = 56  # while its mask still has 48
    assert training.check_training_paths(short, "actor").packing == "plain"


def test_a_state_that_leaks_between_sequences_fails_the_check_however_little_it_leaks(tmp_path):
    model = models.load(tiny.shaped_model(tmp_path, "qwen3"), torch.bfloat16)
    model.backbone.layers[0].mlp.register_forward_hook(lambda *call: call[2] + 0.002 * call[2].cumsum(1))
    assert training.check_training_paths(model, "actor").packing == "plain" and "see one another" in log.warnings[0]


@pytest.mark.parametrize("packing", ["each", "plain"])
def test_under_longrope_a_sequence_does_not_depend_on_the_longest_beside_it(tmp_path, packing):
    model, texts = models.load(tiny.shaped_model(tmp_path, "phi3+longrope")), [LONG[:24], LONG[:25], OTHER]
    if packing == "plain":
        model.paths = Paths()
    wanted = torch.cat([models.plain_logprobs(model.model, text) for text in texts])
    torch.testing.assert_close(model(Pack.predicting(texts, [1] * 3, tiny.CPU)).logprobs, wanted, atol=1e-4, rtol=0)
    prompts = [SHORT, LONG[:30]]
    answers = models.answer(model, prompts, Sampling(6, (), greedy=True))
    assert [answer.tokens for answer in answers] == [greedy(model.model, prompt, 6) for prompt in prompts]


def test_what_release_0_1_stored_of_an_image_text_moe_resumes_and_opens_with_its_trained_experts(tmp_path, monkeypatch):
    shutil.unpack_archive(tiny.FIXTURES / "resume-experts.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    flags = json.loads(Path("out/checkpoints/step-1/checkpoint.json").read_text())["flags"]
    flags |= {"resume": True, "data_output_path": tmp_path / "cache"}
    tiny.run("export", "out", output_dir="exported")
    for steps in (2, 3):  # the second time from a checkpoint of today's
        tiny.run("sft", **flags | {"max_steps": steps})
    assert tiny.metrics("out", "loss") == pytest.approx(tiny.metrics("finished", "loss"), abs=1e-4)
    expert = "model.language_model.layers.0.mlp.experts.0.up_proj.weight"
    assert not torch.equal(tiny.weights("exported")[expert], tiny.weights("start")[expert])
    found = [models.plain_logprobs(models.load(own).model, OTHER) for own in ("out", "finished", "finished/adapter")]
    torch.testing.assert_close(found[1:], found[:1] * 2, atol=2e-3, rtol=0)


def test_an_adapter_of_the_text_model_keeps_its_layers_and_scales_on_the_wrapper(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.shaped_model(tmp_path / "start", "qwen3_5"))
    scales = {"model.layers.1.mlp.up_proj": 40}
    config = LoraConfig(r=2, target_modules=["up_proj"], layers_to_transform=[1, 2], alpha_pattern=scales)
    models.move_adapters(trained := get_peft_model(base, config), 0.1)
    trained.save_pretrained(tmp_path / "adapter")
    found = models.load(tmp_path / "adapter", lora_dim=2)(Pack.predicting([OTHER], [1], tiny.CPU)).logprobs
    torch.testing.assert_close(found, models.plain_logprobs(trained, OTHER), atol=1e-3, rtol=0)

import json
import os
import shutil
from pathlib import Path

import models
import peft
import pytest
import tiny
import torch
from safetensors.torch import save_file
from tiny import scores
from transformers import AutoModelForCausalLM, AutoTokenizer

from dschat.utils.errors import UserError
from dschat.utils.model.files import weight_files
from dschat.utils.model.files.loading import load_frozen
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import find_tokenizer
from dschat.utils.model.spec import ModelSpec
from dschat.utils.packing import Pack

IDS = torch.tensor(models.texts([20]))


def frozen(folder, head="language", **options):
    return load_frozen(
        ModelSpec("model", ModelSource(str(folder), "--model", **options), head), torch.float32, tiny.CPU
    )


def logits(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)(IDS).logits


@pytest.mark.parametrize(("name", "recorded"), tiny.fixture_json("checkpoints/expected.json")["checkpoints"].items())
def test_the_originals_folders_give_their_recorded_outputs(name, recorded):
    is_reward = recorded["kind"] == "reward"
    model = frozen(tiny.FIXTURES / "checkpoints" / name, "value" if is_reward else "language")
    for row in recorded["sequences"]:
        ids = row["input_ids"]
        assert "text" not in row or find_tokenizer(model.spec.source).encode(row["text"]) == ids
        found = (
            model(Pack.of([ids], [range(len(ids))], tiny.CPU))
            if is_reward
            else model(Pack.predicting([ids], [1], tiny.CPU)).logprobs
        )
        assert found.tolist() == pytest.approx(row["values" if is_reward else "token_logprobs"], abs=1e-4)


def test_an_old_llama_folder_with_sentencepiece_and_stored_buffers(tmp_path, capsys):
    import sentencepiece

    base = tmp_path / "base"
    tiny.config("llama").save_pretrained(base)
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.WORDS * 9), model_prefix=base / "tokenizer", **options
    )
    (base / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )
    old = Path(tiny.reward_model(tmp_path / "old", "llama"))
    for file in old.glob("tokenizer*"):
        file.unlink()
    shutil.copy(base / "tokenizer.model", old)
    (old / "config.json").write_text(
        json.dumps(json.loads((old / "config.json").read_text()) | {"_name_or_path": str(base)})
    )
    stored = torch.load(old / "pytorch_model.bin") | {
        "rwtransformer.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(4)
    }
    torch.save(stored, old / "pytorch_model.bin")
    ids = [1, *sentencepiece.SentencePieceProcessor(str(base / "tokenizer.model")).encode("the cat is red")]
    assert scores(capsys, old, ["the cat is red"]) == pytest.approx(
        [frozen(old, "value")(Pack.ending([ids], tiny.CPU)).item()]
    )


def test_missing_damaged_and_pickled_weights_are_errors(tmp_path):
    folder = Path(tiny.language_model(tmp_path))
    stored = {
        name: tensor.clone()
        for name, tensor in tiny.weights(folder).items()
        if "1.mlp.dense_4h_to_h.weight" not in name
    }
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="lacks 1 of the model's weights, such as .*dense_4h_to_h"):
        frozen(folder)
    os.truncate(folder / "model.safetensors", 5000)
    with pytest.raises(UserError, match="damaged or incomplete"):
        frozen(folder)
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Path("an object")}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled code is never loaded"):
        frozen(folder)


def test_gated_missing_and_uncached_models_each_get_their_own_advice(monkeypatch):
    from huggingface_hub import errors

    with pytest.raises(UserError, match="not in the cache.*hf download some/model"):
        frozen("some/model")
    with pytest.raises(UserError, match="no such folder"):
        frozen("./output/typo")
    for error, advice in (
        (errors.GatedRepoError, "is gated. Accept"),
        (errors.RepositoryNotFoundError, "Check the spelling"),
    ):

        def refuse(*_, error=error, **__):
            raise error.__new__(error)

        monkeypatch.setattr("dschat.utils.model.files.source.hf_hub_download", refuse)
        with pytest.raises(UserError, match=advice):
            frozen("some/model")


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "llama"])
@pytest.mark.parametrize("save_format", ["safetensors", "bin"])
def test_merged_model_and_adapter_agree_in_plain_transformers_and_peft(
    tmp_path, supervised, monkeypatch, family, save_format
):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 40_000)
    start = tiny.language_model(tmp_path / "start", family)
    tiny.run(
        "sft",
        **supervised | {"model_name_or_path": start},
        lora_dim=4,
        lora_learning_rate=0.02,
        save_format=save_format,
        output_dir=tmp_path / "out",
    )
    out = (tmp_path / "out").rename(tmp_path / "moved")
    names = {"bin": {"pytorch_model.bin", "vocab.json", "merges.txt"}, "safetensors": {"model.safetensors.index.json"}}[
        save_format
    ]
    assert names <= {file.name for file in out.iterdir()}
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(start), out / "adapter").eval()
    for found in (adapted(IDS).logits, frozen(out / "adapter").model(IDS).logits, frozen(out).model(IDS).logits):
        torch.testing.assert_close(found, logits(out), atol=1e-4, rtol=1e-4)
    assert (logits(out) - logits(start)).abs().max() > 0.1
    assert AutoTokenizer.from_pretrained(out).encode("the cat, 안녕") == tiny.tokenizer().encode("the cat, 안녕")


def test_saved_configs_keep_the_keys_that_transformers_4_reads(tmp_path, supervised):
    tiny.run("sft", **supervised, output_dir=tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    assert (settings["rotary_pct"], settings["rotary_emb_base"]) == (0.5, 5000) and "embed_out.weight" in tiny.weights(
        tmp_path
    )


@pytest.mark.parametrize("lora_dim", [0, 4])
def test_a_peft_adapter_is_a_model_and_belongs_to_the_reference(tmp_path, rlhf, actor, lora_dim):
    settings = peft.LoraConfig(
        r=4, lora_alpha=2, target_modules=["query_key_value"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(actor), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    flags = {
        "actor_model_name_or_path": tmp_path / "adapter",
        "actor_lora_dim": lora_dim,
        "only_optimize_lora": bool(lora_dim),
    }
    tiny.run(
        "rlhf",
        **rlhf | flags | {"actor_learning_rate": 1e-6},
        actor_lora_learning_rate=1e-6,
        output_dir=tmp_path / "out",
    )
    assert (
        all(abs(kl) < 0.01 for kl in tiny.metrics(tmp_path / "out", "kl"))
        and tiny.metrics(tmp_path / "out", "kl")[1] != 0
    )
    torch.testing.assert_close(logits(tmp_path / "out/actor"), adapted(IDS).logits, atol=0.02, rtol=0)


def test_a_reward_adapter_scores_like_its_merged_model(tmp_path, supervised, capsys):
    tiny.run("reward", **supervised, lora_dim=4, lora_learning_rate=0.02, output_dir=tmp_path)
    assert scores(capsys, tmp_path / "adapter", ["the cat"]) == pytest.approx(
        scores(capsys, tmp_path, ["the cat"]), abs=1e-4
    )


OWN_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel
class OwnConfig(GPT2Config):
    model_type = "own"
class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_a_model_with_its_own_code_needs_trust_and_then_round_trips(tmp_path, supervised):
    start = Path(tiny.language_model(tmp_path / "start", "gpt2"))
    (start / "own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (start / "config.json").write_text(json.dumps(json.loads((start / "config.json").read_text()) | own))
    with pytest.raises(UserError, match="--trust_remote_code"):
        tiny.run("sft", **supervised | {"model_name_or_path": start})
    for command, source, out in (
        ("sft", start, "first"),
        ("sft", tmp_path / "first", "second"),
        ("reward", start, "rm"),
    ):
        tiny.run(
            command, **supervised | {"model_name_or_path": source}, trust_remote_code=True, output_dir=tmp_path / out
        )
    shutil.rmtree(start)
    assert (
        type(AutoModelForCausalLM.from_pretrained(tmp_path / "second", trust_remote_code=True)).__name__ == "OwnModel"
    )
    assert frozen(tmp_path / "rm", "value", trust_remote_code=True).model.config.model_type == "own"


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_4_bit_training_in_every_step_saves_a_plain_model(tmp_path, supervised, rlhf, family):
    pytest.importorskip("bitsandbytes")
    start = tiny.language_model(tmp_path / "start", family, hidden_size=64, initializer_range=0.05)
    flags = supervised | {"model_name_or_path": start, "lora_dim": 4, "lora_learning_rate": 0.02, "load_in_4bit": True}
    for command in ("sft", "reward", "dpo"):
        tiny.run(command, **flags | {"max_steps": 6}, output_dir=tmp_path / command)
        rows = tiny.metrics(tmp_path / command)
        assert rows[-1]["eval_loss"] < rows[0]["start_eval_loss"]
    tiny.run("sft", **supervised | {"model_name_or_path": tmp_path / "sft"}, output_dir=tmp_path / "again")
    assert tiny.metrics(tmp_path / "again")[0]["start_eval_loss"] == pytest.approx(
        tiny.metrics(tmp_path / "sft")[-1]["eval_loss"], abs=2e-3
    )
    tiny.run(
        "rlhf",
        **rlhf | {"actor_model_name_or_path": start},
        actor_lora_dim=4,
        load_in_4bit=True,
        output_dir=tmp_path / "ppo",
    )
    assert abs(tiny.metrics(tmp_path / "ppo", "kl")[0]) < 1e-4 and logits(tmp_path / "ppo/actor").isfinite().all()
    for change, message in (
        ({"zero_stage": 3}, "does not work with --zero_stage 3"),
        ({"lora_dim": 0}, "needs adapters"),
    ):
        with pytest.raises(UserError, match=message):
            tiny.run("sft", **flags | change)

"""LoRA on a mixture of experts, and folders whose weights are stored as codes."""

import json
import shutil
from pathlib import Path

import models
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.packing import Pack

(TEXT,) = models.texts([20])


def logprobs(folder):
    return models.load(folder)(Pack.predicting([TEXT], [1], tiny.CPU)).logprobs


def is_routed(name):
    return any(f".{part}." in name for part in ("experts", "gate", "router"))


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4_text+moe", "gpt_oss", "deepseek_v3"])
def test_lora_leaves_experts_and_routers_frozen_and_adapts_a_shared_expert(tmp_path, name):
    folder = tiny.shaped_model(tmp_path, name)
    for tuning, routed in (({}, True), ({"lora_dim": 2}, False), ({"lora_dim": 2, "trains_experts": True}, True)):
        trained = [key for key, own in models.load(folder, **tuning).named_parameters() if own.requires_grad]
        assert any(map(is_routed, trained)) == routed
        assert any("shared_expert" in key for key in trained) == (name in ("qwen3_next", "deepseek_v3"))


@pytest.mark.parametrize(
    ("name", "scope"), [("qwen3_5_moe", "layers.,experts"), ("gpt_oss", "experts,router"), ("mixtral", "experts.down")]
)
def test_named_experts_get_adapters_that_learn_and_load_as_pefts_do(tmp_path, supervised, name, scope):
    start, out = tiny.shaped_model(tmp_path / "start", name), tmp_path / "out"
    flags = {"model_name_or_path": start, "lora_dim": 3, "lora_module_name": scope, "lora_learning_rate": 0.02}
    tiny.run("sft", **supervised | flags, only_optimize_lora=True, output_dir=out)
    before, after = tiny.weights(start), tiny.weights(out)
    changed = " ".join(key for key in before if not torch.equal(before[key], after[key]))
    assert ".experts." in changed and (".router." in changed) == ("router" in scope)
    assert all(".lora_" in key for key in tiny.weights(out / "adapter"))

    ours = models.load(out / "adapter", lora_dim=3, only_lora=True)
    assert ours.paths.grouped_experts and ours.paths.prefix_trees
    theirs = PeftModel.from_pretrained(
        tiny.published_class(name).from_pretrained(start), out / "adapter", is_trainable=True
    )
    found, wanted = ours(Pack.predicting([TEXT], [1], tiny.CPU)).logprobs, models.plain_logprobs(theirs, TEXT)
    torch.testing.assert_close([found, logprobs(out), logprobs(out / "adapter")], [wanted] * 3, atol=1e-3, rtol=0)
    gradients = models.gradients(ours.model, found.sum()), models.gradients(theirs.base_model.model, wanted.sum())
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=2e-3)


def test_an_adapter_that_peft_put_on_the_experts_loads(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.shaped_model(tmp_path / "start", "qwen3_moe"))
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"]))
    models.move_adapters(model, 0.1)
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logprobs(tmp_path / "adapter"), models.plain_logprobs(model, TEXT), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "scope"), [("qwen3_moe", "layers."), ("gpt_oss", "layers.,experts")])
def test_experts_in_4_bits_train_as_the_values_that_their_codes_stand_for(tmp_path, supervised, name, scope):
    bitsandbytes = pytest.importorskip("bitsandbytes.functional")
    start = tiny.shaped_model(tmp_path / "start", name, hidden_size=64, initializer_range=0.05)
    exact = AutoModelForCausalLM.from_pretrained(start)
    for key, weight in exact.model.layers.named_parameters():
        if key.endswith(("_proj", "_proj.weight")):
            codes = bitsandbytes.quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4")
            weight.data = bitsandbytes.dequantize_4bit(*codes)
    exact.save_pretrained(shutil.copytree(start, tmp_path / "exact"))
    flags = supervised | {"lora_dim": 2, "lora_module_name": scope, "lora_learning_rate": 0.02}
    tiny.run("sft", **flags | {"model_name_or_path": tmp_path / "exact"}, output_dir=tmp_path / "wanted")
    tiny.run("sft", **flags | {"model_name_or_path": start}, load_in_4bit=True, output_dir=tmp_path / "found")
    for metric in ("loss", "grad_norm"):
        assert tiny.metrics(tmp_path / "found", metric) == pytest.approx(
            tiny.metrics(tmp_path / "wanted", metric), 1e-4
        )
    tiny.assert_same_training(tmp_path / "found", tmp_path / "wanted", tmp_path / "exact")
    assert not [warning for warning in log.warnings if "experts" in warning]


def quantize(folder, settings, codes_of):
    """`codes_of` gives a weight's stored tensors and the values that they stand for. Returns a folder with those."""
    stored, exact = {}, {}
    for name, weight in tiny.weights(folder).items():
        own, exact[name] = codes_of(name, weight) or ({name: weight}, weight)
        stored |= own
    twin = Path(shutil.copytree(folder, f"{folder}-exact"))
    tiny.save_weights(twin, exact), tiny.save_weights(folder, stored)
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | ({"quantization_config": settings} if settings else {})))
    return twin


def fp8(name, weight, scale_name="_scale_inv"):
    if name.endswith("_proj.weight"):
        scales = 0.01 + torch.rand(len(weight) // 16, weight.shape[1] // 16) / 50
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {name: codes, name + scale_name: scales}, codes.float() * spread


def mxfp4(name, weight):
    """Two codes to a byte, the low one first, and a power of two for each 32."""
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        codes = torch.randint(16, (len(weight), weight.shape[2], weight.shape[1] // 32, 32))
        powers = torch.randint(121, 124, codes.shape[:3])
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
        stored = {f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), f"{name}_scales": powers.byte()}
        return stored, (values * 2.0 ** (powers[..., None] - 127)).flatten(2).mT.contiguous()


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}


@pytest.mark.parametrize(
    ("name", "settings", "codes_of"),
    [("qwen3", FP8, fp8), ("qwen3_5_moe", FP8, fp8), ("gpt_oss", {"quant_method": "mxfp4"}, mxfp4)],
    ids=["fp8", "fp8 experts", "mxfp4"],
)
def test_a_quantized_folder_trains_and_is_saved_as_the_values_that_it_stands_for(
    tmp_path, supervised, name, settings, codes_of
):
    start = tiny.shaped_model(tmp_path / "start", name, hidden_size=64)
    exact = quantize(start, settings, codes_of)
    torch.testing.assert_close(logprobs(start), logprobs(exact), atol=1e-3, rtol=0)
    tiny.run("sft", **supervised | {"model_name_or_path": start, "learning_rate": 0}, output_dir=tmp_path / "out")
    tiny.assert_same_weights(tmp_path / "out", exact, 1e-6)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    ("settings", "scale_name", "message"),
    [
        ({"quant_method": "compressed-tensors"}, "_scale", "quantized by compressed-tensors"),
        (None, "_scale_inv", "FP8 codes.*no quantization_config"),
        (FP8, "_scale", "scales do not apply"),
        ({"quant_method": "bitsandbytes"}, "", "needs LoRA"),
    ],
)
def test_codes_that_cannot_be_dequantized_are_refused_by_name(tmp_path, settings, scale_name, message):
    start = tiny.shaped_model(tmp_path / "start", "qwen3")
    quantize(start, settings, lambda name, weight: fp8(name, weight, scale_name))
    with pytest.raises(UserError, match=message):
        models.load(start)

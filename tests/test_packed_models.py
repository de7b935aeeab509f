import random

import models
import pytest
import tiny
import torch
from peft import inject_adapter_in_model
from transformers import AutoModelForCausalLM

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.job.background import in_background
from dschat.utils.model import logprobs, rotary
from dschat.utils.model.checks.training import check_rotary, failure_of
from dschat.utils.model.compiling import compile_layers
from dschat.utils.model.faster_layers import InPlaceLoraLinear
from dschat.utils.model.files.loading import reference_of
from dschat.utils.model.linear_adapters import AdaptedLinear
from dschat.utils.model.lora import lora_layers
from dschat.utils.packing import Pack
from dschat.utils.partitioning import partition


@pytest.mark.parametrize("family", tiny.REGISTERED | tiny.UNREGISTERED)
@pytest.mark.parametrize("lengths", [(9, 2, 17), (8, 8)])
def test_packs_give_the_plain_logprobs_and_gradients(tmp_path, family, lengths):
    model, texts = models.load(tiny.language_model(tmp_path, family)), models.texts(lengths)
    assert (model.paths.packing == "plain") == (family in ("bloom", "gemma2"))
    wanted = torch.cat([models.plain_logprobs(model.model, text) for text in texts])
    wanted_gradients = models.gradients(model, wanted.sum())
    model.recompute(1)
    found = model(Pack.predicting(texts, [1] * len(texts), tiny.CPU)).logprobs
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(models.gradients(model, found.sum()), wanted_gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "llama"])
def test_faster_layers_give_what_stock_transformers_and_peft_give_with_gradients(tmp_path, family):
    folder, (text,) = tiny.language_model(tmp_path, family), models.texts([11])
    model = models.load(folder, lora_dim=4).model
    models.move_adapters(model)
    stock = inject_adapter_in_model(model.peft_config["default"], AutoModelForCausalLM.from_pretrained(folder))
    stock.load_state_dict(model.state_dict())
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(model.get_parameter(name).requires_grad)
    assert set(map(type, lora_layers(model).values())) == {InPlaceLoraLinear if family == "llama" else AdaptedLinear}
    assert (torch.nn.RMSNorm in map(type, model.modules())) == (family == "llama")
    logprobs = [models.plain_logprobs(one, text) for one in (model, stock)]
    torch.testing.assert_close(*logprobs, atol=1e-4, rtol=1e-4)
    gradients = [models.gradients(one, own.sum()) for one, own in zip((model, stock), logprobs, strict=True)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_rotary_kernel_stands_in_for_one_thread_and_a_wrong_turn_fails_its_check(actor, monkeypatch):
    model, (text,) = models.load(actor), models.texts([7])
    wanted = models.plain_logprobs(model.model, text)
    monkeypatch.setattr(rotary, "_turn", lambda query, key, *_: (query.clone(), key.clone()))
    with rotary.rotary_by_kernel(model.model):
        assert not torch.allclose(models.plain_logprobs(model.model, text), wanted)
        assert torch.equal(in_background(lambda: models.plain_logprobs(model.model, text)).result(), wanted)
    assert torch.equal(models.plain_logprobs(model.model, text), wanted)
    assert "differs" in failure_of(lambda: check_rotary(model))


@pytest.mark.parametrize("head_trains", [True, False])
@pytest.mark.parametrize("in_the_loss", [1, 2], ids=["log-probs", "and entropies"])
@pytest.mark.parametrize("cap", [0, 3])
def test_sliced_head_equals_whole_logits_with_gradients(monkeypatch, head_trains, in_the_loss, cap):
    monkeypatch.setattr(logprobs, "CPU_SLICE_LOGITS", 5 * 40)
    hidden, weight, bias = (torch.randn(*shape) for shape in ((23, 8), (40, 8), (40,)))
    trained = [tensor.requires_grad_() for tensor in (hidden, weight, bias)[: 3 if head_trains else 1]]
    targets, mix = torch.randint(37, (23,)), torch.randn(in_the_loss, 23)
    results, logits = [], hidden @ weight.T + bias
    for pair in (
        logprobs.SlicedLogprobs.apply(hidden, weight, bias, targets, 37, 0.7, True, cap),
        logprobs.whole_logprobs(cap * (logits / cap).tanh() if cap else logits, targets, 37, 0.7),
    ):
        results.append((*pair, *torch.autograd.grad((torch.stack(pair[:in_the_loss]) * mix).sum(), trained)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_dealing_loses_nothing_and_keeps_budget_and_balance(seed):
    draw = random.Random(seed)
    lengths, budget, ranks = (
        [draw.randint(1, 90) for _ in range(draw.randint(1, 80))],
        draw.randint(1, 300),
        draw.randint(1, 5),
    )
    dealt = partition(lengths, budget, ranks)
    assert sorted(index for rank in dealt for batch in rank for index in batch) == list(range(len(lengths)))
    assert len(dealt) == ranks and len({len(rank) for rank in dealt}) == 1
    assert all(len(batch) == 1 or sum(lengths[i] for i in batch) <= budget for rank in dealt for batch in rank)
    loads = [sum(lengths[i] for batch in rank for i in batch) for rank in dealt]
    assert max(loads) - min(loads) <= max(lengths)


@pytest.mark.parametrize(
    ("family", "per_layer"), {"gpt_neox": 4, "gpt_bigcode": 4, "gpt2": 4, "llama": 7, "opt": 6, "bloom": 4}.items()
)
def test_default_lora_scope_finds_each_familys_layers(tmp_path, family, per_layer):
    model = models.load(tiny.language_model(tmp_path / "llama-or-opt", family), lora_dim=4)
    layers = lora_layers(model).values()
    assert len(layers) == 2 * per_layer
    down = torch.cat([layer.lora_A["default"].weight.flatten() for layer in layers])
    assert 0.45 < down.abs().max() <= 0.5 and {layer.scaling["default"] for layer in layers} == {0.25}


def test_lora_scope_takes_lists_and_refuses_what_matches_nothing(actor):
    assert len(lora_layers(models.load(actor, lora_dim=2, lora_scope="query_key_value, dense_4h"))) == 4
    with pytest.raises(UserError, match="--actor_lora_module_name 'q_proj' matches no.*query_key_value"):
        models.load(actor, lora_dim=2, lora_scope="dense,q_proj")


def test_layers_that_peft_refuses_name_the_flag_that_leaves_them_out(tmp_path):
    folder = tiny.language_model(tmp_path, "mamba", state_size=4)
    with pytest.raises(UserError, match="--actor_lora_module_name.*out_proj"):
        models.load(folder, lora_dim=2)
    assert len(lora_layers(models.load(folder, lora_dim=2, lora_scope="in_proj"))) == 2


@pytest.mark.parametrize(
    ("tuning", "copied"), [({}, "all"), ({"lora_dim": 2}, "some"), ({"lora_dim": 2, "only_lora": True}, "none")]
)
def test_reference_copies_only_what_trains(actor, tuning, copied):
    model = models.load(actor, **tuning)
    shared = [parameter in set(model.parameters()) for parameter in reference_of(model).parameters()]
    assert copied == ("none" if all(shared) else "some" if any(shared) else "all")
    assert any(parameter.requires_grad for parameter in model.parameters())


def test_compiled_layers_match_and_never_compile_again_for_a_new_length(tmp_path, monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    from dschat.utils.model import compiling

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(compiling._forward, backend=counter)
    monkeypatch.setattr(compiling, "_compiled", lambda: compiled)
    folder = tiny.language_model(tmp_path, "llama")
    plain, model = models.load(folder), models.load(folder)
    compile_layers(model, model.spec)
    counts = []
    for lengths in ((5, 9), (31, 4, 7), (12,)):
        pack = Pack.predicting(models.texts(lengths), [1] * len(lengths), tiny.CPU)
        found, wanted = (models.gradients(one, one(pack).logprobs.sum()) for one in (model, plain))
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1] > 0 and not log.warnings

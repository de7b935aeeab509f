"""A change that is too small for one step of a 16-bit number is kept on average, wherever it joins one."""

from types import SimpleNamespace

import models
import pytest
import tiny
import torch
from models import Operations, kept
from transformers import AutoModelForCausalLM

from dschat.compat.lora import convert_linear_layer_to_lora, convert_lora_to_linear_layer
from dschat.utils.model import merging, rounding
from dschat.utils.model.attention import Heads
from dschat.utils.model.files.saving import ModelWriter
from dschat.utils.model.fusing import fused
from dschat.utils.model.lora import adapted_weight, adapters_off, lora_layers
from dschat.utils.model.small_sums import add_small
from dschat.utils.model.tree_attention import attend_tree_each
from dschat.utils.packing import Pack
from dschat.utils.utils import moving_average, save_hf_format

BOTH_TYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
WIDE = {"hidden_size": 128, "num_hidden_layers": 1, "initializer_range": 0.05}


def bits(tensor):
    return tensor.detach().view(torch.int16).clone()


@BOTH_TYPES
@pytest.mark.parametrize("number", [1.0, -1.0, 1.5, -0.3, 0.0, 2**-14, 3e-6, -2e-7, 1000.0])
@pytest.mark.parametrize("direction", [torch.inf, -torch.inf])
def test_a_number_goes_to_its_neighbour_as_often_as_it_is_near(dtype, number, direction):
    """Powers of two have a smaller step below them, and fp16 has one step for all numbers under 2^-14."""
    start = torch.tensor(number, dtype=dtype)
    neighbour = start.nextafter(torch.tensor(direction, dtype=dtype))
    if number == 0 and dtype == torch.bfloat16:
        neighbour = neighbour.sign() * 2.0**-107  # it is stored more finely than it is rounded
    for share in (0, 1 / 64, 0.7):
        exact = start.float().lerp(neighbour.float(), share).repeat(2**16)
        found = rounding.rounded(exact, dtype, "a name")
        assert ((found == start) | (found == neighbour)).all()
        assert (found == neighbour).float().mean() == pytest.approx(share, rel=0.1)


def test_the_noise_follows_from_name_and_place_and_has_no_pattern():
    key, like = rounding.key_of("a name"), torch.empty(512, 512)
    noise = rounding.noise_by_place(key, 2**31 - 1000, like)
    assert torch.equal(noise[7], rounding.noise_by_place(key, 2**31 - 1000 + 7 * 512, like[7]))
    assert 0 < noise.min() < noise.max() < 1 and noise.histc(8, 0, 1).std() < 400
    other = rounding.noise_by_place(rounding.key_of("a namf"), 2**31 - 1000, like)
    largest_of_independent_noise = 2 * (512 / 12) ** 0.5
    for matrix in (noise - 0.5, (noise - other) / 2**0.5):
        assert torch.linalg.matrix_norm(matrix, 2) == pytest.approx(largest_of_independent_noise, rel=0.05)


@BOTH_TYPES
def test_a_dithered_master_rounds_to_its_weight_and_then_keeps_a_small_change(dtype):
    weight = torch.cat([torch.randn(2**18), torch.tensor([0, -0.0, 1, -2, 1e-7])]).to(dtype)
    whole, parts = weight.float(), weight.float()
    rounding.dither(whole, dtype, "a name", 0)
    rounding.dither(parts[:1001], dtype, "a name", 0)
    rounding.dither(parts[1001:], dtype, "a name", 1001)
    assert torch.equal(whole, parts) and torch.equal(bits(whole.to(dtype)), bits(weight))
    change = torch.finfo(dtype).eps / 50 * torch.randn_like(whole)
    assert kept((whole + change).to(dtype) - weight, change) == pytest.approx(1, abs=0.05)
    assert kept((weight + change).to(dtype) - weight, change) < 0.3


@BOTH_TYPES
def test_a_small_sum_depends_on_no_batch_and_passes_its_gradient_on(dtype):
    large, small = (torch.randn(300, 1000).mul(size).to(dtype).requires_grad_() for size in (1, 1e-4))
    total = add_small(large, small)
    assert kept(total - large, small) == pytest.approx(1, abs=0.05)
    assert torch.equal(total[7:9].T, add_small(large[7:9].T, small[7:9].T))
    assert torch.equal(add_small(large, 0 * small), large)
    assert all(torch.equal(gradient, large) for gradient in torch.autograd.grad(total, [large, small], large))


def young_adapters(folder, dtype, device=tiny.CPU, **options):
    """Their update is a fiftieth of the type's own precision: in bf16, 1.6e-4 of the weights' size."""
    model = models.load(folder, dtype, device, lora_dim=8, only_lora=True, **options)
    models.move_adapters(model, size=1)
    with torch.no_grad():
        for layer in lora_layers(model).values():
            size = layer.scaling["default"] * layer.lora_A.default.weight.float().std() * 8**0.5
            layer.lora_B.default.weight *= torch.finfo(dtype).eps / 50 * 0.05 / size
    return model


def with_biases(model):
    for name, parameter in model.named_parameters():
        parameter.add_(name.endswith("bias") * torch.randn_like(parameter))


LAYERS = {
    "no bias": ("llama", {}),
    "a bias": ("gpt_neox", {}),
    "stored transposed": ("gpt2", {}),
    "for ZeRO-3": ("llama", {"zero_stage": 3}),
    "4 bits": ("llama", {"four_bit": True}),
}
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@DEVICES
@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.bfloat16) for kind in LAYERS), ("a bias", torch.float16)], ids=str
)
@torch.no_grad()
def test_the_training_pass_keeps_a_young_adapters_output(tmp_path, kind, dtype, device):
    family, options = LAYERS[kind]
    if options.get("four_bit"):
        pytest.importorskip("bitsandbytes")
    folder = tiny.language_model(tmp_path, family, edit=with_biases, **WIDE)
    model = young_adapters(folder, dtype, torch.device(device), **options)
    for layer in lora_layers(model).values():
        inputs = torch.randn(4096, layer.in_features, device=device).to(dtype)
        down, up = (matrix.float() for matrix in merging.adapter_matrices(layer))
        exact = layer.scaling["default"] * inputs.float() @ down.T @ up.T
        with adapters_off(model):
            without = layer(inputs)
        assert kept(layer(inputs) - without, exact) == pytest.approx(1, abs=0.1)


@DEVICES
@pytest.mark.parametrize(("name", "scope"), [("qwen3_moe", "experts"), ("gpt_oss", "experts"), ("gpt_oss", "router")])
@torch.no_grad()
def test_and_so_do_experts_and_routers(tmp_path, name, scope, device):
    """Against the same module in fp32. A router's first output is its scores."""
    folder = tiny.shaped_model(tmp_path, name, hidden_size=256, initializer_range=0.05)
    model = young_adapters(folder, torch.bfloat16, torch.device(device), lora_scope=scope)
    module = getattr(model.backbone.layers[0].mlp, scope)
    hidden = torch.randn(8192, 256, device=device).bfloat16()
    weights, chosen = torch.rand(len(hidden), 4, device=device).bfloat16().topk(2)

    def effect(dtype):
        module.to(dtype)
        inputs = [hidden.to(dtype), chosen, weights.to(dtype)] if scope == "experts" else [hidden.to(dtype)]
        with model._reading_packs(None):
            adapted = module(*inputs)
            with adapters_off(model):
                without = module(*inputs)
        return adapted - without if scope == "experts" else adapted[0] - without[0]

    assert kept(effect(torch.bfloat16), effect(torch.float32)) == pytest.approx(1, abs=0.1 + 0.3 * (scope == "router"))


def test_a_key_that_2000_rows_share_gets_all_their_gradients():
    """All scores are 0, so the shared value is half of what each row's own token reads."""
    pack = Pack.predicting([[5, 6 + row] for row in range(2000)], [1] * 2000, tiny.CPU)
    query, key, value = torch.zeros(3, 2001, 1, 8, dtype=torch.bfloat16)
    heads = Heads(torch.nn.Module(), query, key, value.clone().requires_grad_(), scale=1.0, window=0, dropout=0.0)
    (gradient,) = torch.autograd.grad(attend_tree_each(pack, pack.tree, heads).sum(), heads.value)
    assert gradient[pack.tree.places[0], 0, 0].item() == pytest.approx(1 + 2000 / 2, rel=0.01)


def saved_weights(model, folder):
    ModelWriter(model, tiny.tokenizer(), model.model.dtype).save(folder, "safetensors")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=model.model.dtype)


@DEVICES
@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.bfloat16), ("llama", torch.float16), ("gpt2", torch.bfloat16)], ids=str
)
def test_the_fused_weights_keep_the_update_and_are_those_saved_for_any_slices(
    tmp_path, monkeypatch, family, dtype, device
):
    start = tiny.language_model(tmp_path / "start", family, **WIDE | {"hidden_size": 512})
    model = young_adapters(start, dtype, torch.device(device))
    layers = lora_layers(model.model)
    starts = {path: layer.base_layer.weight.clone() for path, layer in layers.items()}
    with fused(model, 2**30):
        sampled = {path: layer.base_layer.weight.clone() for path, layer in layers.items()}
    changes = [sampled[path] - starts[path] for path in layers]
    exact = [layer.float().get_delta_weight("default") for layer in layers.values()]
    model.model.to(dtype)
    assert kept(*(torch.cat([own.flatten() for own in parts]) for parts in (changes, exact))) == pytest.approx(1, 0.05)
    for elements in (2**24, 20_000, 1 if device == "cpu" else 7000):
        monkeypatch.setattr(merging, "SLICE_ELEMENTS", elements)
        saved = saved_weights(model, tmp_path / "saved")
        assert all(torch.equal(bits(saved.get_submodule(path).weight), bits(sampled[path]).cpu()) for path in layers)


@pytest.mark.parametrize(("kind", "scope"), [("experts", "experts,router"), ("4 bits", "layers.")])
def test_what_is_never_fused_is_saved_with_its_update_too(tmp_path, kind, scope):
    if kind == "4 bits":
        pytest.importorskip("bitsandbytes")
    start = tiny.shaped_model(tmp_path / "start", "gpt_oss", hidden_size=128, initializer_range=0.05)
    model = young_adapters(start, torch.bfloat16, lora_scope=scope, four_bit=kind == "4 bits")
    after = saved_weights(model, tmp_path / "after").state_dict()
    exact = {}
    for path, layer in lora_layers(model.model).items():
        name = f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
        exact[name] = layer.get_delta_weight("default").detach().flatten()
    models.move_adapters(model, size=0)
    before = saved_weights(model, tmp_path / "before").state_dict()
    changes = torch.cat([(after[name] - before[name]).flatten() for name in exact])
    assert kept(changes, torch.cat(list(exact.values()))) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_a_run_its_export_its_average_and_its_loaded_adapter_give_the_same_bits(tmp_path, rlhf, stored):
    start = tiny.language_model(tmp_path / "start", "llama", dtype=stored)
    flags = {"actor_model_name_or_path": start, "actor_lora_dim": 4, "actor_lora_learning_rate": 2e-3, "dtype": "bf16"}
    tiny.run("rlhf", **rlhf | flags, enable_ema=True, save_steps=2, output_dir=tmp_path / "run")
    tiny.run("export", tmp_path / "run", output_dir=tmp_path / "exported")
    for role in ("actor", "actor_ema"):
        tiny.assert_same_weights(tmp_path / "run" / role, tmp_path / "exported" / role)
        merged = models.load(tmp_path / "run" / role / "adapter", torch.bfloat16).model.state_dict()
        torch.testing.assert_close(merged, tiny.weights(tmp_path / "run" / role), atol=0, rtol=0)
        name = "model.layers.0.mlp.up_proj.weight"
        assert not torch.equal(merged[name], tiny.weights(start)[name].bfloat16())


def test_an_adapter_that_is_loaded_in_fp32_is_not_rounded_to_the_type_that_its_base_is_stored_in(tmp_path):
    model = young_adapters(tiny.language_model(tmp_path / "start", "llama", dtype=torch.bfloat16), torch.bfloat16)
    saved_weights(model, tmp_path / "saved")
    merged = models.load(tmp_path / "saved/adapter", torch.float32).model
    for path, layer in lora_layers(model.model.float()).items():
        exact = layer.base_layer.weight + layer.get_delta_weight("default")
        torch.testing.assert_close(merged.get_submodule(path).weight, exact, atol=1e-7, rtol=0)


def test_deepspeed_chats_helpers_merge_as_a_save_does_and_add_an_adapter_as_training_does(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.language_model(tmp_path, "llama", **WIDE), dtype=torch.bfloat16)
    models.move_adapters(convert_linear_layer_to_lora(model, "layers.", 8), size=1e-4)
    layer, inputs = model.model.layers[0].self_attn.q_proj, torch.randn(4096, 128).bfloat16()
    exact = inputs.float() @ layer.get_delta_weight("default").float().T
    assert kept(layer(inputs) - layer.base_layer(inputs), exact) == pytest.approx(1, abs=0.1)

    save_hf_format(model, tiny.tokenizer(), SimpleNamespace(output_dir=tmp_path / "saved"))
    merged = convert_lora_to_linear_layer(model).state_dict()
    torch.testing.assert_close(merged, tiny.weights(tmp_path / "saved"), atol=0, rtol=0)


def test_deepspeed_chats_moving_average_moves_in_bf16():
    average, model = (torch.nn.Linear(256, 256, bias=False).bfloat16() for _ in range(2))
    start = average.weight.detach().clone()
    model.weight.data = start + 0.05 * start.abs()
    for _ in range(50):
        moving_average(model, average, 0.992)
    assert kept(average.weight - start, (1 - 0.992**50) * (model.weight - start)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("family", "dtype", "cycles"), [("gpt_neox", torch.bfloat16, 1000), ("gpt2", torch.float16, 60)], ids=str
)
def test_a_thousand_fuses_leave_every_frozen_bit_even_when_generation_raises(
    tmp_path, monkeypatch, family, dtype, cycles
):
    monkeypatch.setattr("dschat.utils.model.small_sums.PLAIN_SLICES", 1)
    scope = "query_key_value" if family == "gpt_neox" else "layers."
    model = models.load(tiny.language_model(tmp_path, family, num_hidden_layers=1), dtype, lora_dim=4, lora_scope=scope)
    weights = list(map(adapted_weight, lora_layers(model).values()))
    weights[0].data[0, :2] = torch.tensor([0.0, -0.0])
    before = list(map(bits, weights))
    for cycle in range(cycles):
        models.move_adapters(model, size=10 ** -(cycle % 4))
        with pytest.raises(ZeroDivisionError) if cycle % 2 else torch.no_grad(), fused(model, 2**30):
            assert not torch.equal(bits(weights[0]), before[0])
            assert 1 / (1 - cycle % 2)
    torch.testing.assert_close(list(map(bits, weights)), before, atol=0, rtol=0)


@pytest.mark.parametrize("size", [0.01, 0.1, 1])
def test_fusing_keeps_aside_no_more_than_rounding_to_nearest_would(tmp_path, monkeypatch, size):
    model = models.load(tiny.language_model(tmp_path, **WIDE | {"hidden_size": 512}), torch.bfloat16, lora_dim=4)
    models.move_adapters(model, 0.1 * size)
    by_nearest, find, counts = 0, torch.nonzero_static, []
    for layer in lora_layers(model).values():
        weight, update = layer.base_layer.weight, layer.get_delta_weight("default").float()
        by_nearest += int((((weight + update).bfloat16() - update).bfloat16() != weight).sum())
    monkeypatch.setattr(torch, "nonzero_static", lambda lost, size: counts.append(size) or find(lost, size=size))
    with fused(model, 2**30):
        assert 0 < sum(counts) < 1.1 * by_nearest


def test_fusing_makes_no_temporary_near_a_large_matrixs_size_and_waits_for_the_host_once(tmp_path):
    folder = tiny.language_model(tmp_path, hidden_size=128, intermediate_size=2**14)
    model = models.load(folder, torch.bfloat16, lora_dim=4, lora_scope="dense")
    models.move_adapters(model)
    with Operations() as operations, fused(model, 2**30):
        pass
    assert operations.largest_new <= 128 * 2**14 * 2 / 4
    assert not {"_local_scalar_dense", "nonzero"} & set(operations.names) and operations.names.count("stack") == 1

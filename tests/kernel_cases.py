"""The Triton kernels against their plain twins. As a script, under the interpreter or compiling for real cards."""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from unittest.mock import Mock

import models
import tiny
import torch
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from dschat.utils.model.attention import Heads
from dschat.utils.model.checks.training import check_rotary
from dschat.utils.model.families import family_of
from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.model.rotary import rotate
from dschat.utils.model.small_sums import Update, add_small
from dschat.utils.packing import Pack
from dschat.utils.rollout.paged_cache import attend_pages
from dschat.utils.rollout.recurrent_states import step_states
from dschat.utils.rollout.sampling import Sampling

# Heads, KV heads, head width and window: Polyglot, StarCoder, StarCoder2, a width that is no power of two, Gemma 4's
# global layers, and gpt-oss, which has sinks.
SHAPES = [(2, 2, 256, 0), (48, 1, 128, 0), (18, 2, 128, 50), (2, 2, 80, 0), (16, 1, 512, 0), (16, 2, 64, 128)]
# Key heads, value heads, and their widths: Qwen3.5's, and some that are no powers of two.
DELTA_SHAPES = [(2, 4, 128, 128), (3, 3, 24, 40)]
# Heads, KV heads, head width and its turned part: Polyglot, Pythia-2.8b, StarCoder2 and Llama-2-70B.
ROTARY_SHAPES = [(16, 16, 256, 64), (3, 3, 80, 20), (36, 4, 128, 128), (64, 8, 128, 128)]


def compare(heads, kv_heads, dim, window, splits, dtype, device, width=1):
    """The kernel and its twin, on shuffled pages of which two rows share one, against attention written out."""
    from dschat.utils.model.kernels.decode_kernel import decode_attention

    torch.manual_seed(0)
    positions, lengths, like = [0, 1, 62, 199], [width, 1, width, max(1, width - 1)], {"dtype": dtype, "device": device}
    query, key, value = torch.randn(4 * width, heads + 2 * kv_heads, dim, **like).split([heads, kv_heads, kv_heads], 1)
    table, wanted = 1 + torch.randperm(28).view(4, 7), {}
    table[3, 0], sinks = table[2, 0], 3 * torch.randn(heads, device=device) if dim == 64 else None
    pages = torch.full((2, 29, kv_heads, 32, dim), torch.nan, **like)
    for row, position in enumerate(positions):
        for at in range(position):
            pages[:, int(table[row, at // 32]), :, at % 32].normal_()
    after = pages.clone()
    for row, (first, length) in enumerate(zip(positions, lengths, strict=True)):
        for token, position in enumerate(range(first, first + length), row * width):
            after[:, int(table[row, position // 32]), :, position % 32] = torch.stack([key[token], value[token]])
            seen = after[:, table[row].tolist()].transpose(1, 2).flatten(2, 3)[:, :, : position + 1][:, :, -window:]
            keys, values = seen.float().repeat_interleave(heads // kv_heads, 1)
            scores = query[token, :, None].float() @ keys.mT * dim**-0.5
            scores = scores if sinks is None else torch.cat([scores, sinks[:, None, None]], 2)
            wanted[token] = (scores.softmax(2)[..., : keys.shape[1]] @ values)[:, 0]

    places, table, twin = torch.tensor([positions, lengths], device=device), table.int().to(device), pages.nan_to_num()
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    call = Heads(None, query, key, value, dim**-0.5, window, 0.0, sinks)
    for found, stored in (
        (decode_attention(query, key, value, *pages, *places, dim**-0.5, window, splits, table, sinks), pages),
        (attend_pages(call, *twin, *places, table, 224), twin),
    ):
        counted = found[list(wanted)].float()
        torch.testing.assert_close(counted, torch.stack(list(wanted.values())), atol=tolerance, rtol=tolerance)
        assert found.isfinite().all() and torch.equal(stored.nan_to_num()[:, 1:], after.nan_to_num()[:, 1:])


def compare_delta(key_heads, heads, key_dim, value_dim, dtype, device):
    """The kernel and its twin, against transformers' rule. The first row starts afresh on a used page."""
    from dschat.utils.model.kernels.delta_kernel import delta_step

    torch.manual_seed(0)
    query, key = torch.randn(3, 2 * key_heads, key_dim, dtype=dtype, device=device).chunk(2, 1)
    value, rate = (
        torch.randn(3, heads, value_dim, device=device).to(dtype),
        torch.rand(3, heads, device=device).to(dtype),
    )
    deltas, before = Deltas(query, key, value, -rate.float().flip(0), rate), torch.randn(5, heads, key_dim, value_dim)
    (page, position), before = torch.tensor([[4, 1, 2], [0, 1, 70]], device=device), before.to(device)
    repeated = [own.repeat_interleave(heads // key_heads, 1) for own in (query, key)]
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    wanted, states = torch_recurrent_gated_delta_rule(
        *(own[:, None].float() for own in (*repeated, *deltas[2:])),
        initial_state=before[page] * (position > 0)[:, None, None, None], **options,
    )  # fmt: skip
    for step in (lambda deltas, *more: delta_step(*deltas, *more), step_states):
        found = step(deltas, after := before.clone(), page, position)
        torch.testing.assert_close(
            found.float(), wanted[:, 0], atol=1e-5, rtol=1e-4 if dtype == torch.float32 else 1e-2
        )
        torch.testing.assert_close(after, before.index_copy(0, page, states), atol=1e-4, rtol=1e-4)


def compare_rotary(heads, kv_heads, dim, turned, dtype, device):
    torch.manual_seed(0)
    like, results = {"dtype": dtype, "device": device}, []
    joined = torch.randn(1, 5, heads + kv_heads, 2 * dim, **like, requires_grad=True)
    angles = torch.randn(1, 5, turned // 2, **like).repeat(1, 1, 2)
    mix = torch.randn(1, heads + kv_heads, dim, 5, **like).mT  # so that gradients arrive in another layout
    for function in (rotate, apply_rotary_pos_emb):
        query, key = joined[..., dim:].transpose(1, 2).split([heads, kv_heads], 1)
        outputs = function(query, key, angles.cos(), angles.sin())
        results.append((*outputs, *torch.autograd.grad(outputs, joined, mix.split([heads, kv_heads], 1))))
    tolerance = 1e-5 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


UPDATE_SHAPES = [(1, 7, 1), (70, 130, 3), (64, 256, 128)]  # rows, columns and rank


def compare_rounding(rows, columns, rank, dtype, device):
    """Against the plain twins on CPU. The weights span many powers of two, with fp16's subnormal numbers among them."""
    from dschat.utils.model.kernels import rounding_kernel

    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(rows, columns, generator=generator) * torch.logspace(-6, 1, columns)
    left, right = torch.randn(rank, rows, generator=generator).T, torch.randn(columns, rank, generator=generator).T
    weight, left, right = (tensor.to(dtype) for tensor in (weight, left, right))
    update = Update(left, right, 1e-4 / rank**0.5, key=-7, start=2**33 + 2**31 - 5)
    on_device = [tensor.to(device) for tensor in (weight, left, right)]
    for sign in (1, -1):
        found = rounding_kernel.add_update(*on_device, update.scale, update.key, update.start, sign)
        assert (found.cpu() != update.added_to(weight, sign)).float().mean() < 0.005
    small = 1e-3 * weight.flip(0)
    assert torch.equal(rounding_kernel.add_small(on_device[0], small.to(device)).cpu(), add_small(weight, small))


def compare_family(family):
    with tempfile.TemporaryDirectory() as folder:
        model = models.load(tiny.language_model(folder, family, num_hidden_layers=1))
    model.recompute(1)
    prompts, sampling = models.texts((2, 9)), Sampling(3, tuple(range(100)))
    pack, has_rotary = Pack.predicting(prompts, [1, 1], tiny.CPU), family_of(model.model).rotary
    if has_rotary:
        check_rotary(model)
    answers, gradients = [], []
    for paths in (model.paths, replace(model.paths, decoding="kernel", rotary_kernel=has_rotary)):
        model.paths = paths
        answers.append([answer.tokens for answer in models.answer(model, prompts, sampling, join_projections=True)])
        gradients.append(models.gradients(model, model(pack).logprobs.sum()))
    assert answers[0] == answers[1]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def interpret():
    for shape in SHAPES:
        for splits, width in ((1, 1), (4, 1), (None, 4)):
            compare(*shape, splits, torch.float32, "cpu", width)
    compare(4, 2, 16, 3, 1, torch.float32, "cpu", width=16)  # a window that is shorter than the new tokens
    for shape in ROTARY_SHAPES:
        compare_rotary(*shape, torch.float32, "cpu")
    for shape in DELTA_SHAPES:
        compare_delta(*shape, torch.float32, "cpu")
    for shape in UPDATE_SHAPES:
        for dtype in (torch.bfloat16, torch.float16):
            compare_rounding(*shape, dtype, "cpu")
    for family in ("starcoder2", "gpt_neox", "gpt_bigcode", "llama"):
        compare_family(family)


def compile_for_cards():
    """Through Triton's own launcher, whose hints about alignment decide which binary a card gets."""
    from triton import knobs
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from dschat.utils.model.kernels import decode_kernel
    from dschat.utils.model.kernels.delta_kernel import delta_step
    from dschat.utils.model.kernels.rotary_kernel import turn
    from dschat.utils.model.kernels.rounding_kernel import add_small as add_small_kernel
    from dschat.utils.model.kernels.rounding_kernel import add_update

    launch, compiled = JITFunction.run, []
    JITFunction.run = lambda *args, warmup, **options: compiled.append(launch(*args, warmup=True, **options))
    for capability, shared_bytes in ((80, 163 * 1024), (90, 227 * 1024)):
        card = Mock(get_current_device=Mock(return_value=capability))
        card.get_current_target.return_value = GPUTarget("cuda", capability, 32)
        driver.set_active(card)
        compiled.clear()
        decode_kernel._shared_bytes = lambda _, size=shared_bytes: size
        qwen3 = (32, 8, 128, 0)
        cases = [(SHAPES[0], 1, 1), (SHAPES[1], 4, 1), (SHAPES[4], 1, 1), (SHAPES[5], 1, 4), (qwen3, 4, 8)]
        for (heads, kv_heads, dim, window), splits, width in cases:
            new = torch.empty(4 * width, heads + 2 * kv_heads, dim).bfloat16().split([heads, kv_heads, kv_heads], 1)
            caches = torch.empty(2, 4, kv_heads, 32, dim).bfloat16()
            table, sinks = torch.zeros(4, 7).int(), torch.zeros(heads) if window else None
            decode_kernel.decode_attention(*new, *caches, *torch.zeros(2, 4).long(), 0.1, window, splits, table, sinks)
        assert "memdesc<2x64x128xbf16" in compiled[-2].asm["ttgir"]  # the next keys are fetched while these are used
        new, rates = torch.empty(3, 4, 32, 128).bfloat16(), torch.empty(2, 4, 32)
        delta_step(*new, *rates, torch.empty(4, 32, 128, 128), *torch.zeros(2, 4).long())
        for heads, kv_heads, dim, turned in ROTARY_SHAPES[::2]:
            new = torch.empty(4, heads + kv_heads, dim).bfloat16().split([heads, kv_heads], 1)
            turn(*new, *torch.empty(2, 4, turned).bfloat16(), 1.0)
        for dtype, rank in ((torch.bfloat16, 128), (torch.float16, 3)):
            weight = torch.empty(128, 4096, dtype=dtype)
            add_update(weight, weight.new_empty(128, rank), weight.new_empty(rank, 4096), 0.5, key=-7, start=0, sign=1)
            add_small_kernel(weight, weight)
        assert len(compiled) == 14
        for kernel in compiled:
            assert "tt.divisibility" in kernel.asm["ttir"] and kernel.metadata.shared <= shared_bytes
            if kernel.name == "_attend":
                assert len(re.findall(r"async_copy_global_to_local.*bf16", kernel.asm["ttgir"])) >= 4
            with tempfile.NamedTemporaryFile() as binary:
                binary.write(kernel.asm["cubin"]), binary.flush()
                usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
            assert "STACK:0 " in usage, f"{kernel.name} spills registers on sm_{capability}: {usage}"


def broken_kernels():
    """Wrong versions of the decode kernel, each made from the right one by changing what it is told."""
    from dschat.utils.model.kernels.decode_kernel import decode_attention

    def wrong(times=1, last=None, only_at=None, stores=True, reads_table=True):
        def kernel(query, key, value, keys, values, position, length, scale, window, splits, table, sinks=None):
            if only_at in (None, splits):
                scale, window = scale * times, last or window
                keys, values = (keys, values) if stores else (keys.clone(), values.clone())
                table = table if reads_table else table.sort().values
            return decode_attention(
                query, key, value, keys, values, position, length, scale, window, splits, table, sinks
            )

        return kernel

    return {
        "uniform attention": wrong(times=0),
        "a doubled scale": wrong(times=2),
        "only the last 8 keys": wrong(last=8),
        "only the last 32 keys": wrong(last=32),
        "only the last 32 keys, with one split": wrong(last=32, only_at=1),
        "only the last 512 keys, with 16 splits": wrong(last=512, only_at=16),
        "pages in the pool's order": wrong(reads_table=False),
        "no store": wrong(stores=False),
    }


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_cards}[sys.argv[1]]()
    print("agreed")

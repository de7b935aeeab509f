"""The Triton kernels against their plain twins. As a script, under the interpreter or compiling for real cards."""

import sys
import tempfile
from dataclasses import replace

import models
import tiny
import torch
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from dschat.utils.data.packing import Pack
from dschat.utils.model.attention import Heads
from dschat.utils.model.checks import check_rotary
from dschat.utils.model.families import family_of
from dschat.utils.model.rotary import rotate
from dschat.utils.rollout.cache import plain_decode_attention
from dschat.utils.rollout.sampler import Sampling

# Heads, KV heads, head width and window: Polyglot, StarCoder, StarCoder2, and a width that is no power of two.
SHAPES = [(2, 2, 256, 0), (48, 1, 128, 0), (18, 2, 128, 50), (2, 2, 80, 0)]
# Heads, KV heads, head width and its turned part: Polyglot, Pythia-2.8b, StarCoder2 and Llama-2-70B.
ROTARY_SHAPES = [(16, 16, 256, 64), (3, 3, 80, 20), (36, 4, 128, 128), (64, 8, 128, 128)]


def compare(heads, kv_heads, dim, window, splits, dtype, device):
    from dschat.utils.rollout.kernel import decode_attention

    torch.manual_seed(0)
    position, like = torch.tensor([0, 1, 70, 199], device=device), {"dtype": dtype, "device": device}
    query, key, value = torch.randn(4, heads + 2 * kv_heads, dim, **like).split([heads, kv_heads, kv_heads], 1)
    plain = torch.randn(2, 4, kv_heads, 200, dim, **like)
    unwritten = (torch.arange(200, device=device) >= position[:, None])[:, None, :, None]
    caches = plain.masked_fill(unwritten, torch.nan)
    found = decode_attention(query, key, value, *caches, position, dim**-0.5, window, splits)
    wanted = plain_decode_attention(Heads(None, query, key, value, dim**-0.5, window, 0.0), *plain, position, 200)
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(caches[:, range(4), :, position], plain[:, range(4), :, position])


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
        for splits in (1, 4):
            compare(*shape, splits, torch.float32, "cpu")
    for shape in ROTARY_SHAPES:
        compare_rotary(*shape, torch.float32, "cpu")
    for family in ("starcoder2", "gpt_neox", "gpt_bigcode", "llama"):
        compare_family(family)


def compile_for_cards():
    import triton
    from triton.backends.compiler import GPUTarget

    from dschat.utils.model import rotary_kernel
    from dschat.utils.rollout import kernel

    types = dict.fromkeys(("Q", "K", "V", "KCache", "VCache", "Out", "Cos", "Sin", "QOut", "KOut"), "*bf16")
    types |= {"Position": "*i64", "Lse": "*fp32", "Parts": "*fp32", "scale": "fp32", "direction": "fp32"}
    cases = [
        (kernel._attend, kernel.constants(*SHAPES[0], 1), types),
        (kernel._attend, kernel.constants(*SHAPES[1], 4), types | {"Out": "*fp32"}),
        (kernel._merge, kernel.constants(*SHAPES[1], 4), types),
        *((rotary_kernel._turn, rotary_kernel.constants(*shape), types) for shape in ROTARY_SHAPES[::2]),
    ]
    for capability, shared_bytes in ((80, 163 * 1024), (90, 227 * 1024)):
        for function, constants, own in cases:
            sizes = {name: size for name, size in constants.items() if name in function.arg_names}
            signature = {name: "constexpr" if name in sizes else own.get(name, "i32") for name in function.arg_names}
            source = triton.compiler.ASTSource(function, signature, sizes)
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 4, "num_stages": 2})
            assert compiled.asm["cubin"] and compiled.metadata.shared <= shared_bytes


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_cards}[sys.argv[1]]()
    print("agreed")

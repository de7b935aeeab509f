"""The decode kernel against its plain twin. As a script, under Triton's interpreter or compiling for real cards."""

import sys

import torch

from dschat.utils.model.attention import Heads
from dschat.utils.rollout.cache import plain_decode_attention

# Heads, KV heads, head width and window: Polyglot, StarCoder, StarCoder2, and a width that is no power of two.
SHAPES = [(2, 2, 256, 0), (48, 1, 128, 0), (18, 2, 128, 50), (2, 2, 80, 0)]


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


def interpret():
    import tempfile
    from dataclasses import replace

    import models
    import tiny

    from dschat.utils.rollout.sampler import Sampling

    for shape in SHAPES:
        for splits in (1, 4):
            compare(*shape, splits, torch.float32, "cpu")
    for family in ("starcoder2", "gpt_neox", "gpt_bigcode"):
        with tempfile.TemporaryDirectory() as folder:
            model = models.load(tiny.language_model(folder, family, num_hidden_layers=1))
        prompts, sampling = models.texts((2, 9)), Sampling(3, tuple(range(100)))
        wanted = [answer.tokens for answer in models.answer(model, prompts, sampling)]
        model.paths = replace(model.paths, decoding="kernel")
        assert [answer.tokens for answer in models.answer(model, prompts, sampling, join_projections=True)] == wanted


def compile_for_cards():
    import triton
    from triton.backends.compiler import GPUTarget

    from dschat.utils.rollout import kernel

    types = dict.fromkeys(("Q", "K", "V", "KCache", "VCache", "Out"), "*bf16")
    types |= {"Position": "*i64", "Lse": "*fp32", "Parts": "*fp32", "scale": "fp32"}
    for capability, shared_bytes in ((80, 163 * 1024), (90, 227 * 1024)):
        for function, shape, splits in (
            (kernel._attend, SHAPES[0], 1),
            (kernel._attend, SHAPES[1], 4),
            (kernel._merge, SHAPES[1], 4),
        ):
            sizes = {
                name: size for name, size in kernel.constants(*shape, splits).items() if name in function.arg_names
            }
            own = types | ({"Out": "*fp32"} if function is kernel._attend and splits > 1 else {})
            signature = {name: "constexpr" if name in sizes else own.get(name, "i32") for name in function.arg_names}
            source = triton.compiler.ASTSource(function, signature, sizes)
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 4, "num_stages": 2})
            assert compiled.asm["cubin"] and compiled.metadata.shared <= shared_bytes


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_cards}[sys.argv[1]]()
    print("agreed")

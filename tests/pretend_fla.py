"""A stand-in for the package fla, whose kernels need a card. It keeps their rules, and computes by transformers."""

import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule


def install(monkeypatch, forgets_states=False):
    """Gives the list of its calls."""
    calls = []

    def rule(q, k, v, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
        assert len(q) == 1 and cu_seqlens.dtype == torch.long and beta.shape == v.shape[:3]
        assert initial_state is None or (len(initial_state), initial_state.dtype) == (
            len(cu_seqlens) - 1,
            torch.float32,
        )
        calls.append(len(cu_seqlens))
        q, k = (heads.repeat_interleave(v.shape[2] // q.shape[2], 2) for heads in (q, k))
        results = []
        for number, (start, end) in enumerate(pairwise(cu_seqlens_cpu.tolist())):
            state = None if initial_state is None or forgets_states else initial_state[number, None]
            run = [tensor[:, start:end] for tensor in (q, k, v, g, beta)]
            results.append(torch_recurrent_gated_delta_rule(*run, initial_state=state, **options))
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, 1), torch.cat(states)

    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        module = SimpleNamespace(chunk_gated_delta_rule=rule, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    return calls

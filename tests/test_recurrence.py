"""The convolution and the delta rule on random prefix trees, against transformers' own on each whole sequence."""

import random

import models
import pretend_fla
import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from dschat.utils.model.recurrence import segments
from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.packing import Pack


@pytest.mark.parametrize("way", ["in turn", "doubling", "fla"])
@pytest.mark.parametrize("seed", range(12))
def test_any_tree_gives_each_sequences_own_outputs_gradients_and_last_states(monkeypatch, seed, way):
    monkeypatch.setattr(segments, "MOST_GENERATIONS_IN_TURN", {"cpu": 0 if way == "doubling" else 99})
    pretend_fla.install(monkeypatch)
    draw, texts = random.Random(seed), [[1] * 12] * 2
    torch.manual_seed(seed)
    monkeypatch.setattr(segments, "BLOCK_TOKENS", draw.choice([1, 4, 64]))
    monkeypatch.setattr(segments, "WORKING_BYTES", {"cpu": draw.choice([1, 2**30])})
    for _ in range(draw.randint(1, 6)):
        texts.append(draw.choice(texts)[: draw.randint(0, 14)] + draw.choices([1, 2], k=draw.randint(1, 9)))
    pack = Pack.ending(draw.sample(texts, len(texts)), tiny.CPU)
    tree, tokens = pack.tree, len(pack.tree.ids)
    shapes = (2, 5), (2, 5), (4, 3), (4,), (4,), (6,)
    leaves = [torch.randn(tokens, *shape, requires_grad=True) for shape in shapes] + [
        torch.randn(6, 4, requires_grad=True)
    ]
    deltas, inputs, weight = Deltas(*leaves[:3], -leaves[3].sigmoid(), leaves[4].sigmoid()), *leaves[5:]
    state, last_inputs = torch.randn(1, 4, 5, 3), torch.randn(1, 3, 6)

    ours = segments.Segments(tree.lengths, tree.parents, tiny.CPU, by_fla=way == "fla")
    mixed, states = ours.delta_rule_from(state.expand(len(texts), -1, -1, -1), deltas)
    convolved, lasts = ours.convolve_from(last_inputs.expand(len(texts), -1, -1), inputs, weight)
    found, wanted = [mixed[tree.places], convolved[tree.places], states, lasts], []
    for path in tree.places.split(pack.lengths):
        query, key, *rest = (own[None, path] for own in deltas)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        own = torch_recurrent_gated_delta_rule(*(x.repeat_interleave(2, 2) for x in (query, key)), *rest, **options)
        whole = torch.cat([last_inputs[0], inputs[path]])
        wanted.append((own[0][0], F.conv1d(whole.T, weight[:, None], groups=6).T, own[1], whole[None, -3:]))
    wanted = list(map(torch.cat, zip(*wanted, strict=True)))
    directions = list(map(torch.randn_like, found[:2]))
    gradients = [torch.autograd.grad(own[:2], leaves, directions, retain_graph=True) for own in (found, wanted)]
    torch.testing.assert_close((found, gradients[0]), (wanted, gradients[1]), atol=1e-4, rtol=1e-4)


def test_a_layer_of_qwen3_5_at_16k_takes_under_2000_operations_with_a_cards_memory(monkeypatch):
    monkeypatch.setattr(segments, "WORKING_BYTES", {"cpu": segments.WORKING_BYTES["cuda"]})
    shapes = (16, 128), (16, 128), (32, 128), (32,), (32,)
    deltas = Deltas(*(torch.empty(16384, *shape, device="meta", requires_grad=True) for shape in shapes))
    with models.Operations() as operations:
        segments.Segments([16384], [-1], torch.device("meta")).delta_rule(deltas).sum().backward()
    assert operations.launches < 1900  # the rest of the layer has fewer than 100

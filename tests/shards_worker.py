"""Decoding on the shards of three ranks, over which few rows divide. Each rank compares with its own whole model."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import models
import recorded_answers
import torch
from test_pages import promised

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.engine import on_shards, zero
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.predictor import Predictor
from dschat.utils.job import ranks
from dschat.utils.rollout import scheduler
from dschat.utils.rollout.sampling import Sampling


def sampler_on_shards(model, **chunks):
    actor = Frozen.of(model, replace(model.spec, zero_stage=3), torch.float32)
    return Predictor(actor, Chunks(gather_actor=False, on_shards=True, **chunks), tokenizer=None).sampler


def recorded():
    """The first rank has most rows, the second few, and the last none."""
    requests = recorded_answers.requests()[slice(*(0, 21, 24, 24)[ranks.rank() :][:2])]
    zero.shard(model := recorded_answers.actor(), torch.float32, offload=False)
    sampler = sampler_on_shards(model, rollout_rows=8, cache_tokens=100, prefill_tokens=40)
    return ranks.concatenate([answer.tokens for answer in models.answered(sampler, requests)])


def compare_episodes(folder):
    torch.manual_seed(0)
    models.move_adapters(model := models.load(folder, zero_stage=3, lora_dim=2))
    sampling, reply = Sampling(6, tuple(range(90))), lambda *_: promised([7, 8])
    requests = [replace(request, sampling=sampling) for request in recorded_answers.requests()[ranks.rank() :: 9]]
    wanted = models.played(models.sampler(model), requests, reply)
    zero.shard(model, torch.float32, offload=False)
    found = models.played(sampler_on_shards(model), requests, reply)
    for own, plain in zip(sum(found, []), sum(wanted, []), strict=True):
        assert own.tokens == plain.tokens
        torch.testing.assert_close(own.logprobs, plain.logprobs, atol=1e-4, rtol=1e-4)
    return sum(layer.weight.ds_numel for layer in on_shards.layers_left_on_shards(model)) / zero.count_parameters(model)


if __name__ == "__main__":
    zero.join_job(600)
    scheduler.PAGE_TOKENS = 4
    folder = Path(sys.argv[-1])
    results = {"recorded": recorded()}
    results["staying"] = {own.name: compare_episodes(own) for own in sorted(folder.glob("*/"))}
    results["warnings"] = list(log.warnings)
    with patch.object(on_shards, "_all_gather", lambda own: torch.cat([own] * ranks.count())):
        results["recorded, after a failed check"] = recorded()
    results["later warnings"] = log.warnings
    if ranks.rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
    ranks.leave_job()

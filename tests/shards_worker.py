"""Decoding on the shards of three ranks, over which few rows divide. Each rank compares with its own whole model."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import models
import release_answers
import tiny
import torch
from test_pages import promised

from dschat.utils import log
from dschat.utils.engine import on_shards, zero
from dschat.utils.engine.answering import Answerer
from dschat.utils.job import ranks
from dschat.utils.packing import Chunks
from dschat.utils.rollout import scheduler
from dschat.utils.rollout.decoder import Decoder


def answerer_of(model, **chunks):
    zero.shard(model, torch.float32, offload=False)
    config = zero.engine_config(3, torch.float32, False, zero.count_parameters(model), trains=False)
    actor = SimpleNamespace(module=model, stage=3, engine=zero.library().initialize(model=model, config=config)[0])
    return Answerer(actor, Chunks(gather_actor=False, on_shards=True, **chunks))


def released_answers():
    """The first rank has most rows, the second few, and the last none."""
    own = release_answers.requests()[slice(*(0, 21, 24, 24)[ranks.rank() :][:2])]
    answerer = answerer_of(release_answers.actor(), rollout_rows=8, cache_tokens=100, prefill_tokens=40)
    return ranks.concatenate([answer.tokens for answer in answerer.answer(own, release_answers.SAMPLING)])


def compare_episodes(folder):
    torch.manual_seed(0)
    models.move_adapters(model := models.load(folder, lora_dim=2))
    requests = release_answers.requests()[ranks.rank() :: 9]
    sampling, reply = release_answers.Sampling(6, tuple(range(90))), lambda *_: promised([7, 8])
    wanted = Decoder(model, Chunks(), tiny.CPU).converse(requests, sampling, reply)
    answerer = answerer_of(model)
    with answerer.ready():
        found = answerer.decoder.converse(requests, sampling, reply)
    for own, plain in zip(sum(found, []), sum(wanted, []), strict=True):
        assert own.tokens == plain.tokens
        torch.testing.assert_close(own.logprobs, plain.logprobs, atol=1e-4, rtol=1e-4)
    return sum(layer.weight.ds_numel for layer in on_shards.staying_layers(model)) / zero.count_parameters(model)


if __name__ == "__main__":
    zero.join_job(600)
    scheduler.PAGE_TOKENS = 4
    folder = Path(sys.argv[-1])
    results = {"released": released_answers()}
    results["staying"] = {own.name: compare_episodes(own) for own in sorted(folder.glob("*/"))}
    results["warnings"] = list(log.warnings)
    with patch.object(on_shards, "_from_all", lambda own: torch.cat([own] * ranks.count())):
        results["released, after a failed check"] = released_answers()
    results["later warnings"] = log.warnings
    if ranks.rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
    ranks.leave_job()

"""The first stage: from prompts to answered samples, on the actor's training weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dschat.utils.data.tokenizing import Encoded
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.files.tokenizer import decode_answer, decode_with_tags
from dschat.utils.rollout.sampler import Answer, Request

from .models import Models
from .samples import Group, Sample, in_groups
from .tool_use import Play, ToolUse

Numbered = tuple[int, Encoded, int]  # a prompt's index in the run's order, the prompt, and which of its answers


def roll_out_groups(models: Models, prompts: Sequence[tuple[int, Encoded]], size: int) -> list[Group[Sample]]:
    """Each prompt comes with its index in the run's order. Each rank answers a share, and gets all the groups."""
    watchdog.enter("rollout")
    own = [(index, prompt, n) for index, prompt in ranks.own_share(prompts) for n in range(size)]
    samples = _play(models, models.tool_use, own) if models.tool_use else _answer(models, own)
    by_rank = ranks.gather([replace(sample, environment=None) for sample in samples])
    by_rank[ranks.rank()] = samples  # environments stay where they are
    return in_groups((sample for share in by_rank for sample in share), [size] * len(prompts))


def _answer(models: Models, own: Sequence[Numbered]) -> list[Sample]:
    answers = models.answerer.answer([Request(prompt.tokens, index, n) for index, prompt, n in own], models.sampling)
    return [_sample(models, index, prompt, [answer]) for (index, prompt, _), answer in zip(own, answers, strict=True)]


def _play(models: Models, use: ToolUse, own: Sequence[Numbered]) -> list[Sample]:
    plays = [Play(use, prompt, models.sampling) for _, prompt, _ in own]
    requests = [Request(play.prompt.tokens, index, n) for play, (index, _, n) in zip(plays, own, strict=True)]
    reply = (lambda number, answer: plays[number].reply(answer)) if use.turns else None
    played, samples = models.answerer.converse(requests, models.sampling, reply), []
    for play, request, turns in zip(plays, requests, played, strict=True):
        sample = _sample(models, request.index, play.prompt, turns, play.between)
        samples.append(replace(sample, **play.finish(turns), environment=play.environment))
    return samples


def _sample(
    models: Models, index: int, prompt: Encoded, turns: Sequence[Answer], between: Sequence[list[int]] = ()
) -> Sample:
    """What stands `between` two turns is context, like the prompt."""
    tokens, chosen, last, stop_ids = list(prompt.tokens), list[int](), turns[-1], models.sampling.stop_ids
    for turn, after in zip(turns, [*between, []], strict=True):
        chosen += range(len(tokens), len(tokens) + len(turn.tokens))
        tokens += turn.tokens + after
    said = [token for token in last.tokens if token not in stop_ids]
    return Sample(
        tokens=tokens,
        chosen=chosen if between else range(chosen[0], len(tokens)),
        stopped=last.stopped,
        index=index,
        prompt_text=prompt.text,
        answer_text=decode_answer(models.tokenizer, tokens[: -len(last.tokens)], said),
        columns=prompt.columns,
        sampler_logprobs=np.concatenate([turn.logprobs for turn in turns]),
        conversation=prompt.conversation,
        asked=prompt.asked,
        completion=decode_with_tags(models.tokenizer, prompt.tokens, tokens[chosen[0] :], stop_ids),
    )

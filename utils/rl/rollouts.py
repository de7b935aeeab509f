"""From prompts to answered samples, on the actor's training weights."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dschat.utils.data.tokenizing import Encoded
from dschat.utils.job import ranks, watchdog
from dschat.utils.job.seeding import seed_from
from dschat.utils.packing import token_list
from dschat.utils.rl.agents.playing import play_agent
from dschat.utils.rl.answered import Asked, sample_of, sample_of_answer
from dschat.utils.rl.models import Models
from dschat.utils.rl.samples import Sample
from dschat.utils.rl.tools.episodes import Play, ToolUse, score_environments, start_environments
from dschat.utils.rollout.sampling import Request


def roll_out(models: Models, prompts: Sequence[tuple[int, Encoded]], group_size: int) -> list[Sample]:
    """Answers each prompt `group_size` times. A prompt comes with its place in the run's order, which fixes its draws.

    Each rank answers a share, and gets all the samples, with the answers to one prompt side by side.
    """
    watchdog.enter("rollout")
    share = [(index, prompt, number) for index, prompt in ranks.share_of(prompts) for number in range(group_size)]
    if models.inputs.agent:
        samples = play_agent(models, models.inputs.agent, share)
    elif models.tool_use:
        samples = _play(models, models.tool_use, share)
    else:
        samples = _answer(models, share)
    return on_all_ranks(samples)


def on_all_ranks(samples: list[Sample]) -> list[Sample]:
    """Every rank's samples, in the ranks' order. Environments stay where they are, and tokens travel as arrays."""
    if ranks.count() == 1:
        return samples
    sent = [(replace(sample, tokens=[], environment=None), np.array(sample.tokens, np.int32)) for sample in samples]
    gathered = []
    for rank, received in enumerate(ranks.gather(sent)):
        if rank == ranks.rank():
            gathered += samples
        else:
            gathered += [replace(sample, tokens=token_list(tokens)) for sample, tokens in received]
    return gathered


def _answer(models: Models, share: Sequence[Asked]) -> list[Sample]:
    sampler = models.actor.sampler
    episodes = [sampler.add(Request(prompt.tokens, models.sampling, index, number)) for index, prompt, number in share]
    sampler.finish()
    pairs = zip(share, episodes, strict=True)
    return [sample_of_answer(models, index, prompt, episode.turns[0]) for (index, prompt, _), episode in pairs]


def _play(models: Models, tool_use: ToolUse, share: Sequence[Asked]) -> list[Sample]:
    sampler = models.actor.sampler
    desks = itertools.cycle(tool_use.toolbox.desks)
    plays = []
    for index, prompt, number in share:
        seed = seed_from(models.sampling.seed, index, number)
        plays.append(Play(tool_use, prompt, models.sampling, next(desks), seed))
    if tool_use.toolbox.factory:
        start_environments(plays)
    episodes = []
    for play, (index, _, number) in zip(plays, share, strict=True):
        request = Request(play.prompt.tokens, models.sampling, index, number)
        episodes.append(sampler.add(request, play.reply if tool_use.turns else None))
    sampler.finish()
    if tool_use.toolbox.reward_name:
        score_environments(plays)
    samples = []
    for play, episode in zip(plays, episodes, strict=True):
        play.end_with(episode.turns[-1])
        samples.append(play.completed(sample_of(models, episode.request.index, play.prompt, play.account)))
    return samples

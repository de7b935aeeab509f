"""From prompts to answered samples, on the actor's training weights."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dschat.utils.data.conversation import Conversation, Messages, as_messages, message
from dschat.utils.data.format import Format
from dschat.utils.data.tokenizing import Encoded, Note
from dschat.utils.job import ranks, watchdog
from dschat.utils.job.seeding import seed_from
from dschat.utils.model.files.tokenizer import decode_answer, decode_with_tags
from dschat.utils.packing import token_list
from dschat.utils.rl.models import Models
from dschat.utils.rl.samples import Sample
from dschat.utils.rl.tools.episodes import Play, ToolUse, score_environments, start_environments
from dschat.utils.rollout.sampling import Answer, Request

Asked = tuple[int, Encoded, int]  # a prompt's place in the run's order, the prompt, and which of its answers this is


def roll_out(models: Models, prompts: Sequence[tuple[int, Encoded]], group_size: int) -> list[Sample]:
    """Answers each prompt `group_size` times. A prompt comes with its place in the run's order, which fixes its draws.

    Each rank answers a share, and gets all the samples, with the answers to one prompt side by side.
    """
    watchdog.enter("rollout")
    share = [(index, prompt, number) for index, prompt in ranks.share_of(prompts) for number in range(group_size)]
    samples = _play(models, models.tool_use, share) if models.tool_use else _answer(models, share)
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
    return [sample_of(models, index, prompt, episode.turns) for (index, prompt, _), episode in pairs]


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
        sample = sample_of(models, episode.request.index, play.prompt, episode.turns, play.replies)
        samples.append(play.completed(sample, episode.turns[-1]))
    return samples


def _question(format: Format, prompt: Encoded) -> str | Messages:
    """A chat's messages, if the run has kept its rows, and otherwise the prompt's text."""
    if not (prompt.asked and prompt.notes & Note.IS_CHAT):
        return prompt.text
    chat = format.as_read(Conversation.from_json(prompt.asked))
    messages = format.messages(as_messages(chat.prompt), chat)
    return [*messages, message("assistant", chat.prefill)] if chat.prefill else messages


def sample_of(
    models: Models, index: int, prompt: Encoded, turns: Sequence[Answer], replies: Sequence[list[int]] = ()
) -> Sample:
    """The reply that stands between two turns is context, like the prompt."""
    tokenizer = models.actor.tokenizer
    stop_ids = models.sampling.stop_ids
    tokens = list(prompt.tokens)
    action_positions: list[int] = []
    for turn, reply in zip(turns, [*replies, []], strict=True):
        action_positions += range(len(tokens), len(tokens) + len(turn.tokens))
        tokens += turn.tokens + reply
    last_turn = turns[-1]
    before_last_turn = tokens[: -len(last_turn.tokens)]
    said = [token for token in last_turn.tokens if token not in stop_ids]
    answer_text = decode_answer(tokenizer, before_last_turn, said)
    completion = decode_with_tags(tokenizer, prompt.tokens, tokens[len(prompt.tokens) :], stop_ids)
    messages = []
    if prompt.notes & Note.IS_CHAT:
        reader = models.inputs.response_reader
        messages = [reader.read(before_last_turn, last_turn.tokens)[0] if reader else message("assistant", completion)]
        if reader and reader.hides_thinking:
            answer_text = reader.without_special_tokens(str(messages[0]["content"]))
    return Sample(
        tokens=tokens,
        action_positions=action_positions if replies else range(len(prompt.tokens), len(tokens)),
        stopped=last_turn.stopped,
        index=index,
        prompt_text=prompt.text,
        answer_text=answer_text,
        columns=prompt.columns,
        sampler_logprobs=np.concatenate([turn.logprobs for turn in turns]),
        conversation=prompt.conversation,
        asked=prompt.asked,
        completion=completion,
        messages=messages,
        question=_question(models.inputs.format, prompt),
    )

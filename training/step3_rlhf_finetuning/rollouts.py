"""The first stage: from prompts to answered samples, on the actor's training weights."""

from collections.abc import Sequence

from dschat.utils.data.tokenizing import Encoded
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.files.tokenizer import decode_answer
from dschat.utils.rollout.sampler import Request

from .models import Models
from .samples import Group, Sample, in_groups


def roll_out_groups(models: Models, prompts: Sequence[tuple[int, Encoded]], size: int) -> list[Group[Sample]]:
    """Each prompt comes with its index in the run's order. Each rank answers a share, and gets all the groups."""
    watchdog.enter("rollout")
    own = [(index, prompt, n) for index, prompt in ranks.own_share(prompts) for n in range(size)]
    answers = models.answerer.answer([Request(prompt.tokens, index, n) for index, prompt, n in own], models.sampling)
    samples = []
    for (index, prompt, _), answer in zip(own, answers, strict=True):
        tokens, stop_ids = prompt.tokens + answer.tokens, models.sampling.stop_ids
        text = decode_answer(
            models.tokenizer, prompt.tokens, [token for token in answer.tokens if token not in stop_ids]
        )
        chosen, texts = range(len(prompt.tokens), len(tokens)), (prompt.text, text, prompt.columns)
        samples.append(Sample(tokens, chosen, answer.stopped, index, *texts, answer.logprobs, prompt.conversation))
    return in_groups(ranks.concatenate(samples), [size] * len(prompts))

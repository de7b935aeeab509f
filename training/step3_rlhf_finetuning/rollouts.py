"""From prompts to answered samples, on the actor's training weights."""

from collections.abc import Sequence
from contextlib import nullcontext

from dschat.utils.data.tokenizing import Encoded
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.files.tokenizer import decode_answer
from dschat.utils.rollout.decoder import Decoder
from dschat.utils.rollout.sampler import Request

from .experience import Sample
from .metrics import Stopwatch
from .rlhf_engine import DeepSpeedRLHFEngine


def roll_out(
    engine: DeepSpeedRLHFEngine, prompts: Sequence[tuple[int, Encoded]], samples_per_prompt: int, clock: Stopwatch
) -> list[Sample]:
    """Each prompt comes with its index in the run's order. Each rank answers a share, and gets all the samples."""
    watchdog.enter("rollout")
    own = [(index, prompt, n) for index, prompt in ranks.own_share(prompts) for n in range(samples_per_prompt)]
    lockstep = engine.actor.stage == 3 and not engine.chunks.gather_actor
    decoder = Decoder(engine.actor.module, engine.chunks, ranks.device(), lockstep)
    with clock.timing("rollout_s"), nullcontext() if lockstep else engine.actor.whole():
        answers = decoder.generate([Request(prompt.tokens, index, n) for index, prompt, n in own], engine.sampling)
    samples = []
    for (index, prompt, _), answer in zip(own, answers, strict=True):
        text = decode_answer(engine.tokenizer, prompt.tokens, answer.tokens)
        sample = Sample(prompt.tokens, answer.tokens, answer.stopped, index, prompt.text, text, prompt.columns)
        sample.sampler_logprobs = answer.logprobs
        samples.append(sample)
    return ranks.concatenate(samples)

"""From answers to rewards. To shape the reward, edit `Rewards.finish`."""

import math
from collections.abc import Callable

import numpy as np

from dschat.utils import log
from dschat.utils.config import DEFAULT_SCORE_CLIP
from dschat.utils.engine.passes import run_without_gradients
from dschat.utils.job import ranks
from dschat.utils.packing import Pack

from .experience import Sample
from .flags import RLHFConfig
from .reward_function import RewardFunction
from .rlhf_engine import DeepSpeedRLHFEngine


class Rewards:
    def __init__(self, engine: DeepSpeedRLHFEngine, config: RLHFConfig, function: RewardFunction | None = None) -> None:
        self.engine, self.config, self.texts_cut = engine, config, 0
        if function is None and config.reward_function:
            function = RewardFunction(config.reward_function, config.reward_timeout)
        self.function = function

    def start(self, samples: list[Sample]) -> Callable[[], None]:
        """A slow reward function runs beside whatever the caller does before it calls the result."""
        function_scores = self.function.start(samples) if self.function else lambda: [0.0] * len(samples)

        def complete() -> None:
            for sample, by_model, by_function in zip(
                samples, self._model_scores(samples), function_scores(), strict=True
            ):
                sample.score = by_model + by_function
                self.finish(sample, by_model)

        return complete

    def finish(self, sample: Sample, by_model: float) -> None:
        """Sets the reward that is learned from, given `sample.score` and the reward model's part of it."""
        if limit := self.config.clip_reward_value:
            reward = float(np.clip(sample.score, -limit, limit))
            sample.was_clipped = abs(sample.score) > limit
        else:
            reward = sample.score - by_model + float(np.clip(by_model, -DEFAULT_SCORE_CLIP, DEFAULT_SCORE_CLIP))
            sample.was_clipped = abs(by_model) > DEFAULT_SCORE_CLIP
        if not sample.stopped:
            reward -= self.config.missing_eos_penalty or 0.0
        sample.reward = reward if math.isfinite(sample.score) else math.nan  # clipping must not hide an infinity

    def _model_scores(self, samples: list[Sample]) -> list[float]:
        model, inputs = self.engine.reward, self.engine.inputs
        if model is None or inputs.reader is None:
            return [0.0] * len(samples)
        texts = []
        for sample in ranks.own_share(samples):
            ids = sample.prompt + sample.answer[: -1 if sample.answer[-1] in inputs.stop_ids else None]
            own_ids = ids if inputs.reads_actor_tokens else None
            texts.append(inputs.reader.tokens_of_rollout(sample.prompt_text + sample.answer_text, own_ids))
        texts = ranks.concatenate(texts)
        if cut := sum(len(text) > inputs.reader.limit for text in texts):
            self.texts_cut += cut
            log.warn(
                f"Some texts exceed the reward model's {inputs.reader.limit} positions and lose their "
                "start; reward_texts_cut counts them."
            )
        texts = [inputs.reader.fitted(text) for text in texts]

        def score(batch: list[list[int]]) -> list[float]:
            return model(Pack.ending(batch, ranks.device())).tolist()

        return run_without_gradients("reward pass", texts, list(map(len, texts)), self.engine.chunks, [model], score)

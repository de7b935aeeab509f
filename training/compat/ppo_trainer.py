"""DeepSpeed-Chat's Python API, for loops of your own. It runs the same rollout and update as main.py."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dschat.compat.experience import answer_lengths
from dschat.compat.learner import Learner, Sample, roll_out
from dschat.compat.padded import from_padded, to_padded
from dschat.compat.rlhf_engine import DeepSpeedRLHFEngine
from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.step3_rlhf_finetuning.logs import print_answers
from dschat.utils import log
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.job import ranks
from dschat.utils.model.files.tokenizer import decode, padding_id


class DeepSpeedPPOTrainer:
    """Every rank calls the same methods in the same order, each with its own batch."""

    def __init__(self, rlhf_engine: DeepSpeedRLHFEngine, args: Any) -> None:
        self.rlhf_engine, self.args, self.tokenizer = rlhf_engine, args, rlhf_engine.tokenizer
        names = "actor_model_name_or_path", "critic_model_name_or_path"
        self.config = RLHFConfig.from_args(args, **{name: getattr(rlhf_engine.config, name) for name in names})
        self.actor_model, self.critic_model = rlhf_engine.actor, rlhf_engine.critic
        self.ref_model, self.reward_model = rlhf_engine.ref, rlhf_engine.reward
        self.learner = Learner(rlhf_engine, self.config)
        self.metrics: dict[str, Any] = {}  # of the last update
        self.generate_time = 0.0
        self._prompts_seen = 0
        self._batches: list[list[Sample]] = []
        self._blocks: list[list[int]] = []
        self._unsup_coef = self.config.unsup_coef

    def generate_experience(self, prompts: Tensor, mask: Tensor, step: int) -> dict[str, Tensor]:
        """Answers padded prompts. The result has `--samples_per_prompt` adjacent rows for each."""
        config, learner = self.config, self.learner
        own = [row[kept].tolist() for row, kept in zip(prompts.cpu(), mask.cpu().bool(), strict=True)]
        if not all(own):
            raise ValueError("A prompt is empty under its mask.")
        for spec in self.rlhf_engine.specs.values():
            if spec.tuning:
                spec.check_length(
                    max(map(len, own)) + config.max_answer_seq_len, "The longest prompt plus --max_answer_seq_len"
                )
        by_rank = ranks.gather([Encoded(ids, text=decode(self.tokenizer, ids)) for ids in own])
        indexed = list(enumerate((prompt for part in by_rank for prompt in part), self._prompts_seen))
        self._prompts_seen += len(indexed)
        learner.clock.seconds.clear()
        samples = roll_out(self.rlhf_engine, indexed, config.samples_per_prompt, learner.clock)
        learner.score(samples)
        learner.calibrate_value_head(samples)
        learner.remember_old(samples)
        self.generate_time = learner.clock.seconds["rollout_s"]
        if config.print_answers and step % config.print_answers_interval == 0:
            print_answers(samples, step)
        start, repeats = sum(map(len, by_rank[: ranks.rank()])), config.samples_per_prompt
        prompts, mask = (tensor.repeat_interleave(repeats, 0) for tensor in (prompts, mask))
        own_samples = samples[start * repeats : (start + len(own)) * repeats]
        return to_padded(own_samples, prompts, mask, padding_id(self.tokenizer))

    def train_rlhf(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Queues a batch, and updates every `--gradient_accumulation_steps` calls. Returns actor and critic loss."""
        sampling = self.rlhf_engine.sampling

        def has_stopped(prompt: list[int], answer: list[int]) -> bool:
            return answer[-1] in sampling.stop_ids or bool(sampling.find_stop and sampling.find_stop(prompt, answer))

        batch = ranks.concatenate(from_padded(inputs, has_stopped))
        if self.config.advantage_estimator != "gae" and len(inputs["rewards"]) % self.config.samples_per_prompt:
            raise ValueError("Under RLOO and GRPO, a batch must hold all the answers to each of its prompts.")
        for sample in batch:
            # The two parts of a score cannot be told apart here, and a function's part is not clipped by default.
            self.learner.rewards.finish(sample, by_model=0.0 if self.config.reward_function else sample.score)
        self.learner.compare_answers(batch)
        self._batches.append(batch)
        if self._is_due() and not self._waits_for_text():
            self.flush()
            losses = [self.metrics["actor_loss"], self.metrics["critic_loss"] or 0.0]
        else:
            losses = self._current_losses(batch)
        return torch.tensor(losses[0], device=ranks.device()), torch.tensor(losses[1], device=ranks.device())

    def _current_losses(self, batch: list[Sample]) -> list[float]:
        def sums(samples: list[Sample]) -> list[list[float]]:
            losses = self.learner.losses(samples)
            per_token = torch.stack([losses["actor_loss"], losses["critic_loss"]], 1)
            return [part.sum(0).tolist() for part in per_token.split(answer_lengths(samples))]

        per_answer = self.learner.without_gradients("loss pass", batch, self.learner.trained, sums)
        return (torch.tensor(per_answer).sum(0) / sum(answer_lengths(batch))).tolist()

    def _is_due(self) -> bool:
        return len(self._batches) >= self.config.gradient_accumulation_steps

    def _waits_for_text(self) -> bool:
        return False

    def flush(self) -> None:
        """Applies whatever is queued as an update, even a short one."""
        if self._batches:
            batches, blocks, self._batches, self._blocks = self._batches, self._blocks, [], []
            outcome, self.metrics = self.learner.update(batches, blocks=blocks, unsup_coef=self._unsup_coef)
            self.metrics["skipped"] = outcome != "applied"
            if self.metrics["skipped"]:
                log.say(f"The update was skipped on all ranks: {outcome}.")

    def get_overflow(self) -> tuple[bool, bool]:
        """Whether the actor and the critic skipped the last update, which they do together."""
        return (self.metrics.get("skipped", False),) * 2

    def train(self) -> None:
        """Each pass sets its own mode, so this and `eval` exist only for loops that call them."""

    eval = train


class DeepSpeedPPOTrainerUnsupervised(DeepSpeedPPOTrainer):
    """With `--unsupervised_dataset_name`, an update waits for the `train_unsupervised` call after its last batch."""

    def _waits_for_text(self) -> bool:
        return (
            bool(self.config.unsupervised_dataset_name)
            and len(self._batches) == self.config.gradient_accumulation_steps
        )

    def train_unsupervised(self, inputs: Mapping[str, Tensor], unsup_coef: float) -> Tensor:
        """Queues `input_ids`, less what `attention_mask` hides, for the current update. Returns their mean loss."""
        ids = inputs["input_ids"].cpu()
        mask = inputs.get("attention_mask", torch.ones_like(ids)).cpu().bool()
        blocks = ranks.concatenate([row[kept].tolist() for row, kept in zip(ids, mask, strict=True) if kept.sum() > 1])

        def sums(batch: list[list[int]]) -> list[float]:
            return [float(part.sum()) for part in self.learner.text_losses(batch).split([len(b) - 1 for b in batch])]

        total = sum(self.learner.without_gradients("loss pass", blocks, [self.rlhf_engine.actor], sums))
        self._blocks += blocks
        self._unsup_coef = unsup_coef
        if self._is_due():
            self.flush()
        return torch.tensor(total / sum(len(block) - 1 for block in blocks), device=ranks.device())

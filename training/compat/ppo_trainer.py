"""DeepSpeed-Chat's trainer, for its scripts. It runs the same rollout and update as main.py, on padded batches."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dschat.compat.edited_update import EditedBatch, EditedObjective, whiten
from dschat.compat.padded import answered_rows, from_padded, to_padded, without_right_padding
from dschat.compat.padded_maths import PaddedMaths, changed_methods
from dschat.compat.rlhf_engine import DeepSpeedRLHFEngine
from dschat.step3_rlhf_finetuning.advantages import GAE, make_estimator
from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.step3_rlhf_finetuning.losses import text_losses
from dschat.step3_rlhf_finetuning.main import learn
from dschat.step3_rlhf_finetuning.objective import Objective
from dschat.step3_rlhf_finetuning.scorers import make_scorers, shaped
from dschat.utils import log
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import DEFAULT_SCORE_CLIP
from dschat.utils.job import ranks
from dschat.utils.model.files.tokenizer import decode, decode_answer, padding_id
from dschat.utils.rl.reporting.logs import print_answers
from dschat.utils.rl.reporting.metrics import update_metrics
from dschat.utils.rl.rewards.functions import RewardFunctions
from dschat.utils.rl.rewards.scoring import run_scorers
from dschat.utils.rl.rewards.sources import RewardSources
from dschat.utils.rl.rollouts import roll_out
from dschat.utils.rl.samples import Experience, Sample, in_groups
from dschat.utils.rl.schedule import Schedule
from dschat.utils.rl.state import LearningState
from dschat.utils.rollout.sampling import through_first_stop

ATTRIBUTES = ("kl_ctl", "clip_reward_value", "cliprange", "cliprange_value", "gamma", "lam", "max_answer_seq_len")


def _of_all_ranks(items: list[Any]) -> tuple[list[Any], slice]:
    """Every rank's items, and where this rank's stand among them."""
    by_rank = ranks.gather(items)
    start = sum(len(share) for share in by_rank[: ranks.rank()])
    return [item for share in by_rank for item in share], slice(start, start + len(items))


class DeepSpeedPPOTrainer(PaddedMaths):
    """Every rank calls the same methods in the same order, each with its own batch.

    A subclass may set the `ATTRIBUTES`, and override `_generate_sequence` and the methods of `PaddedMaths`.
    """

    max_answer_seq_len: int

    def __init__(self, rlhf_engine: DeepSpeedRLHFEngine, args: Any) -> None:
        self.rlhf_engine = rlhf_engine
        self.args = args
        self.tokenizer = rlhf_engine.tokenizer
        self.actor_model = rlhf_engine.actor
        self.critic_model = rlhf_engine.critic
        self.ref_model = rlhf_engine.ref
        self.reward_model = rlhf_engine.reward
        self.config = config = RLHFConfig.from_args(
            args,
            actor_model_name_or_path=rlhf_engine.config.actor_model_name_or_path,
            critic_model_name_or_path=rlhf_engine.config.critic_model_name_or_path,
        )
        self.z3_enabled = config.actor_zero_stage == 3
        self.end_of_conversation_token_id = self.tokenizer.eos_token_id
        self.metrics: dict[str, Any] = {}  # of the last update
        self.generate_time = 0.0

        self._models = models = rlhf_engine.models
        self._state = LearningState(config)
        self._estimator = make_estimator(config, models, self._state)  # its config follows the attributes
        schedule = Schedule(replace(config, max_steps=max(1, int(rlhf_engine.num_total_iters))), 1, ranks.count())
        sources = RewardSources.of(models, RewardFunctions.of(config), self._state, schedule)
        self._scorers = make_scorers(sources, models, config)
        self._prompts_seen = 0

        # Queued for the next update:
        self._batches: list[list[Experience]] = []
        self._edited: list[EditedBatch] = []
        self._text_blocks: list[list[int]] = []
        self._unsup_coef = config.unsup_coef

        # What the padded tensors do not say:
        self._width = 0  # of the present batch's prompts
        self._masks: dict[tuple[int, ...], Tensor] = {}  # of those prompts
        self._lengths: dict[tuple[int, ...], int] = {}  # of the answers that we sampled for them, by row
        self._sampler_logprobs: dict[tuple[int, ...], np.ndarray | None] = {}  # of the present round, by its tokens
        self._has_trained = False  # on that round

        self._followed = self._first_attributes()
        for name, value in self._followed.items():
            if not hasattr(self, name):  # a subclass may have set it already
                setattr(self, name, value)
        if config.unsupervised_dataset_name and not hasattr(self, "train_unsupervised"):
            log.warn(
                "--unsupervised_dataset_name has no effect on a DeepSpeedPPOTrainer. DeepSpeed-Chat's script uses it "
                "only together with --unsupervised_dataset_config_name."
            )

    def _first_attributes(self) -> dict[str, Any]:
        config = self.config
        attributes = {name: getattr(config, name) for name in ATTRIBUTES}
        attributes["lam"] = GAE(config, self._models, self._state).lam
        if not config.clip_reward_value:
            attributes["clip_reward_value"] = math.inf if config.reward_function else DEFAULT_SCORE_CLIP
        return attributes

    def _score_limits(self) -> tuple[float, float]:
        """Until somebody sets the clip, it lies around the reward model's usual scores."""
        if self._estimator.config.clip_reward_value or self.config.reward_function:
            return super()._score_limits()
        return self._state.clipped(-math.inf), self._state.clipped(math.inf)

    def _follow_attributes(self) -> None:
        """Passes on the attributes that have changed."""
        changed = {name: getattr(self, name) for name in ATTRIBUTES if getattr(self, name) != self._followed[name]}
        self._followed |= changed
        if "kl_ctl" in changed:
            self._state.kl_ctl = float(changed.pop("kl_ctl"))
            if self._state.kl_ctl and not self._models.reference:
                raise UserError(
                    "The trainer's kl_ctl needs a reference model, and with args.kl_ctl at 0 there is none."
                )
        if "max_answer_seq_len" in changed:
            self._models.sampling = replace(self._models.sampling, max_tokens=int(changed.pop("max_answer_seq_len")))
        if "clip_reward_value" in changed:
            changed["clip_reward_value"] = changed["clip_reward_value"] or math.inf
        if changed:
            numbers: dict[str, Any] = {name: float(value) for name, value in changed.items()}
            self._estimator.config = replace(self._estimator.config, **numbers)

    def _note_prompts(self, prompts: Tensor, mask: Tensor) -> None:
        self._masks |= {tuple(row): kept for row, kept in zip(prompts.tolist(), mask.cpu().bool(), strict=True)}
        self._width = prompts.shape[1]

    def _generate_sequence(self, prompts: Tensor, mask: Tensor, step: int) -> Tensor:
        """Prompts and answers, padded, with `--samples_per_prompt` adjacent rows for each prompt."""
        self._follow_attributes()
        models = self._models
        group_size = self.config.samples_per_prompt
        pad_id = padding_id(self.tokenizer)
        unpadded = [row[kept].tolist() for row, kept in zip(prompts.cpu(), mask.cpu().bool(), strict=True)]
        if not all(unpadded):
            raise ValueError("A prompt is empty under its mask.")
        longest = max(len(prompt) for prompt in unpadded) + models.sampling.max_tokens
        for spec in models.specs.values():
            if spec.tuning:
                spec.check_length(longest, "The longest prompt plus --max_answer_seq_len")

        all_prompts, share = _of_all_ranks([Encoded(ids) for ids in unpadded])
        numbered = list(enumerate(all_prompts, self._prompts_seen))
        self._prompts_seen += len(numbered)
        samples = roll_out(models, numbered, group_size)[share.start * group_size : share.stop * group_size]
        rows = answered_rows(samples, prompts.repeat_interleave(group_size, 0), pad_id)
        self._note_prompts(prompts, mask)
        for row, sample in zip(rows.tolist(), samples, strict=True):
            self._lengths[tuple(without_right_padding(row, pad_id))] = len(sample.answer)
            self._sampler_logprobs[tuple(sample.tokens)] = sample.sampler_logprobs
        return rows

    def _read_row(self, row: list[int]) -> tuple[Tensor, Sample]:
        """A prompt's mask and its sample. Only where a subclass has made the row must its lengths be told from ids."""
        pad_id = padding_id(self.tokenizer)
        stop_ids = self._models.sampling.stop_ids
        padded_prompt = torch.tensor(row[: self._width])
        rest = row[self._width :]
        mask = self._masks.get(tuple(row[: self._width]), (padded_prompt != pad_id).cumsum(0) > 0)
        length = self._lengths.get(tuple(without_right_padding(row, pad_id))) or through_first_stop(rest, stop_ids)
        prompt = padded_prompt[mask].tolist()
        answer = rest[:length] if length else without_right_padding(rest, pad_id)
        return mask, Sample(
            tokens=prompt + answer,
            action_positions=range(len(prompt), len(prompt) + len(answer)),
            stopped=bool(answer) and self._has_stopped(prompt, answer),
            prompt_text=decode(self.tokenizer, prompt),
            answer_text=decode_answer(self.tokenizer, prompt, [token for token in answer if token not in stop_ids]),
        )

    def _has_stopped(self, prompt: list[int], answer: list[int]) -> bool:
        sampling = self._models.sampling
        return answer[-1] in sampling.stop_ids or bool(sampling.find_stop and sampling.find_stop(prompt, answer, 0))

    def generate_experience(self, prompts: Tensor, mask: Tensor, step: int) -> dict[str, Tensor]:
        """Answers padded prompts. The result has a row for each that `_generate_sequence` gives with an answer."""
        self._follow_attributes()
        config = self.config
        started = time.perf_counter()
        self._masks = {}
        self._lengths = {}
        if self._has_trained:
            self._sampler_logprobs = {}
            self._has_trained = False
        self._note_prompts(prompts, mask)
        with torch.no_grad():
            rows = self._generate_sequence(prompts, mask, step)
        self.generate_time = ranks.seconds_since(started)

        kept_prompts = []
        masks = []
        answered = []
        for row in [] if rows is None else rows.tolist():
            prompt_mask, sample = self._read_row(row)
            if sample.answer:
                kept_prompts.append(row[: self._width])
                masks.append(prompt_mask)
                answered.append(sample)
        self._require_equal_batches(len(answered), len(prompts) * config.samples_per_prompt)
        all_answered, share = _of_all_ranks(answered)
        samples = self._scored(all_answered)
        if config.print_answers and step % config.print_answers_interval == 0:
            print_answers(samples, step)
        return to_padded(
            samples[share], prompts.new_tensor(kept_prompts), torch.stack(masks), padding_id(self.tokenizer)
        )

    def _scored(self, answered: Sequence[Sample]) -> list[Experience]:
        samples = [
            shaped(sample, self._estimator.config) for sample in run_scorers(answered, self._scorers, self._models)
        ]
        if not all(sample.is_scored for sample in samples):
            raise UserError("--reward_function returned None. Only main.py can leave an answer without a score.")
        if isinstance(self._estimator, GAE):
            self._estimator.calibrate_value_head(samples)
        return self._models.with_old_policy(samples, samples)

    def _require_equal_batches(self, kept: int, sampled: int) -> None:
        """Ranks that call `train_rlhf` unequally often would wait for each other for ever."""
        size = self.config.per_device_training_batch_size
        kept_by_rank, sampled_by_rank = zip(*ranks.gather((kept, sampled)), strict=True)
        batch_counts = {math.ceil(rows / size) for rows in kept_by_rank}
        if kept_by_rank != sampled_by_rank and (0 in batch_counts or len(batch_counts) > 1):
            raise UserError(
                f"_generate_sequence left the ranks {list(kept_by_rank)} answers, but each needs the same number of "
                f"training batches of up to {size}, and at least one. Give unwanted answers a low reward instead."
            )

    def _read_experience(self, inputs: Mapping[str, Tensor]) -> list[Experience]:
        """This rank's samples, with the rewards that follow from their scores, which the script may have edited."""
        if self._models.teacher and "teacher_logprobs" not in inputs:
            raise UserError("The experience lacks teacher_logprobs, which generate_experience has put into it.")
        samples = []
        for sample in from_padded(inputs, self._has_stopped):
            # The two parts of a score cannot be told apart here, and a function's part is not clipped by default.
            clipped = sample.score if self.config.reward_function else self._state.clipped(sample.score)
            sampler_logprobs = self._sampler_logprobs.get(tuple(sample.tokens))
            if sampler_logprobs is not None and len(sampler_logprobs) != len(sample.answer):
                sampler_logprobs = None
            samples.append(
                shaped(replace(sample, reward=clipped, sampler_logprobs=sampler_logprobs), self._estimator.config)
            )
        if not self._models.critic:
            in_groups(samples, self.config.samples_per_prompt)  # which refuses a part of a group
        return samples

    def train_rlhf(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Queues a batch, and updates every `--gradient_accumulation_steps` calls. Returns actor and critic loss."""
        self._follow_attributes()
        self._has_trained = True
        samples, share = _of_all_ranks(self._read_experience(inputs))
        is_edited = self._edited if self._batches else changed_methods(self)  # all the batches of an update go one way
        if is_edited:
            self._edited.append(EditedBatch(self, self._estimator, inputs, samples, share))
            samples = self._edited[-1].samples
        else:
            samples = self._estimator.estimate(samples, outliving=range(len(samples)))
        self._batches.append(samples)
        if self._is_due() and not self._waits_for_text():
            self.flush()
            means = self.metrics
        else:
            means = self._present_losses(samples)
        device = ranks.device()
        return torch.tensor(means["actor_loss"], device=device), torch.tensor(
            means.get("critic_loss") or 0.0, device=device
        )

    def _present_losses(self, samples: list[Experience]) -> dict[str, Any]:
        """The losses of the batch that was queued last."""
        if self._edited:
            lengths = [len(sample.answer) for sample in samples]
            losses = self._edited[-1].losses
            return {name: float(np.average([loss.value for loss in losses[name]], weights=lengths)) for name in losses}
        data = [self._models.datum([sample]) for sample in samples]
        return self._models.trainer.evaluate(data, Objective(self._estimator).losses, with_entropy=True)

    def _is_due(self) -> bool:
        return len(self._batches) >= self.config.gradient_accumulation_steps

    def _waits_for_text(self) -> bool:
        return False

    def flush(self) -> None:
        """Applies whatever is queued as an update, even a short one."""
        if not self._batches:
            return
        batches = self._batches
        edited = self._edited
        text_blocks = self._text_blocks
        self._batches = []
        self._edited = []
        self._text_blocks = []

        estimator = self._estimator
        if estimator.config.unsup_coef != self._unsup_coef:
            estimator.config = replace(estimator.config, unsup_coef=self._unsup_coef)
        if edited and self.config.whiten_advantages:
            whiten(edited)
        objective = EditedObjective.of(estimator, edited) if edited else Objective.for_update(estimator, batches)
        kl_ctl = self._state.kl_ctl
        means, step = learn(objective, batches, text_blocks)

        samples = [sample for batch in batches for sample in batch]
        self.metrics = update_metrics(samples, means, step, self._models, self._state)
        self.metrics |= {"kl_ctl": kl_ctl, "skipped": step.outcome != "applied"}
        if self.config.target_kl:
            self.kl_ctl = self._followed["kl_ctl"] = self._state.kl_ctl
        if self.metrics["skipped"]:
            log.say(f"The update was skipped on all ranks: {step.outcome}.")

    def get_overflow(self) -> tuple[bool, bool]:
        """Whether the actor and the critic skipped the last update, which they do together."""
        skipped = self.metrics.get("skipped", False)
        return skipped, skipped

    def train(self) -> None:
        """Each pass sets its own mode, so this and `eval` exist only for loops that call them."""

    eval = train


class DeepSpeedPPOTrainerUnsupervised(DeepSpeedPPOTrainer):
    """With `--unsupervised_dataset_name`, an update waits for the `train_unsupervised` call after its last batch."""

    def _waits_for_text(self) -> bool:
        is_last_batch = len(self._batches) == self.config.gradient_accumulation_steps
        return is_last_batch and bool(self.config.unsupervised_dataset_name)

    def train_unsupervised(self, inputs: Mapping[str, Tensor], unsup_coef: float) -> Tensor:
        """Queues `input_ids`, less what `attention_mask` hides, for the current update. Returns their mean loss."""
        ids = inputs["input_ids"].cpu()
        mask = inputs.get("attention_mask", torch.ones_like(ids)).cpu().bool()
        blocks = ranks.concatenate([row[kept].tolist() for row, kept in zip(ids, mask, strict=True) if kept.sum() > 1])
        data = [self._models.text_datum(block) for block in blocks]
        means = self._models.trainer.evaluate(data, partial(text_losses, config=self.config), with_critic=False)
        self._text_blocks += blocks
        self._unsup_coef = float(unsup_coef)
        if self._is_due():
            self.flush()
        return torch.tensor(means["unsupervised_loss"], device=ranks.device())

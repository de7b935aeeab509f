"""DeepSpeed-Chat's Python API, for loops of your own. It runs the same rollout and update as main.py."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dschat.compat.edited_update import EditedBatch, whiten
from dschat.compat.experience import Sample as PlainSample
from dschat.compat.experience import answer_lengths
from dschat.compat.learner import Learner, Sample, roll_out
from dschat.compat.padded import answered_rows, from_padded, to_padded, without_padding
from dschat.compat.padded_maths import PaddedMaths, changed_methods
from dschat.compat.rlhf_engine import DeepSpeedRLHFEngine
from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.step3_rlhf_finetuning.logs import print_answers
from dschat.utils import log
from dschat.utils.config import DEFAULT_SCORE_CLIP
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.errors import UserError
from dschat.utils.job import ranks
from dschat.utils.model.files.tokenizer import decode, decode_answer, padding_id

ATTRIBUTES = ("kl_ctl", "clip_reward_value", "cliprange", "cliprange_value", "gamma", "lam", "max_answer_seq_len")


def _of_all_ranks(own: list[Any]) -> tuple[list[Any], slice]:
    """Everyone's items, and where this rank's stand among them."""
    by_rank = ranks.gather(own)
    start = sum(map(len, by_rank[: ranks.rank()]))
    return [item for part in by_rank for item in part], slice(start, start + len(own))


class DeepSpeedPPOTrainer(PaddedMaths):
    """Every rank calls the same methods in the same order, each with its own batch.

    A subclass may set the attributes and override the methods of `PaddedMaths`, and `_generate_sequence`.
    """

    max_answer_seq_len: int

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
        self._edited: list[EditedBatch] = []
        self._masks: dict[tuple[int, ...], Tensor] = {}  # of this batch's padded prompts
        self._lengths: dict[tuple[int, ...], int] = {}  # of the answers that we sampled, by row
        self._width = 0  # of the prompts

        config = self.config
        self.z3_enabled, self.end_of_conversation_token_id = config.actor_zero_stage == 3, self.tokenizer.eos_token_id
        clip = config.clip_reward_value or (math.inf if config.reward_function else DEFAULT_SCORE_CLIP)
        self._followed = {name: getattr(config, name) for name in ATTRIBUTES}
        self._followed |= {"lam": self.learner.lam, "clip_reward_value": clip}
        for name, value in self._followed.items():
            if not hasattr(self, name):  # a subclass may have set it already
                setattr(self, name, value)
        if config.unsupervised_dataset_name and not hasattr(self, "train_unsupervised"):
            log.warn(
                "--unsupervised_dataset_name has no effect on a DeepSpeedPPOTrainer. DeepSpeed-Chat's script uses it "
                "only together with --unsupervised_dataset_config_name."
            )

    def _follow_attributes(self) -> None:
        """Passes on those that have changed."""
        learner, engine = self.learner, self.rlhf_engine
        changed = {name: getattr(self, name) for name in ATTRIBUTES if getattr(self, name) != self._followed[name]}
        self._followed |= changed
        if "clip_reward_value" in changed:
            changed["clip_reward_value"] = changed["clip_reward_value"] or math.inf
        changed = {name: float(value) for name, value in changed.items()}
        if changed.get("kl_ctl") and not engine.ref:
            raise UserError("The trainer's kl_ctl needs a reference model, and with args.kl_ctl at 0 there is none.")
        if length := int(changed.pop("max_answer_seq_len", 0)):
            engine.sampling = replace(engine.sampling, max_tokens=length)
        learner.kl_ctl, learner.lam = changed.pop("kl_ctl", learner.kl_ctl), changed.pop("lam", learner.lam)
        if changed:
            learner.config = learner.rewards.config = replace(learner.config, **changed)

    def _note_prompts(self, prompts: Tensor, mask: Tensor) -> None:
        self._masks |= {tuple(row): kept for row, kept in zip(prompts.tolist(), mask.cpu().bool(), strict=True)}
        self._width = prompts.shape[1]

    def _generate_sequence(self, prompts: Tensor, mask: Tensor, step: int) -> Tensor:
        """Prompts and answers, padded, with `--samples_per_prompt` adjacent rows for each prompt."""
        self._follow_attributes()
        engine, repeats, pad_id = self.rlhf_engine, self.config.samples_per_prompt, padding_id(self.tokenizer)
        own = [row[kept].tolist() for row, kept in zip(prompts.cpu(), mask.cpu().bool(), strict=True)]
        if not all(own):
            raise ValueError("A prompt is empty under its mask.")
        for spec in engine.specs.values():
            if spec.tuning:
                longest = max(map(len, own)) + engine.sampling.max_tokens
                spec.check_length(longest, "The longest prompt plus --max_answer_seq_len")
        everyones, place = _of_all_ranks([Encoded(ids) for ids in own])
        indexed = list(enumerate(everyones, self._prompts_seen))
        self._prompts_seen += len(indexed)
        samples = roll_out(engine, indexed, repeats, self.learner.clock)[place.start * repeats : place.stop * repeats]
        rows = answered_rows(samples, prompts.repeat_interleave(repeats, 0), pad_id)
        self._note_prompts(prompts, mask)
        for row, sample in zip(rows.tolist(), samples, strict=True):
            self._lengths[tuple(without_padding(row, pad_id))] = len(sample.answer)
        return rows

    def _read_row(self, row: list[int]) -> tuple[Tensor, Sample]:
        """A prompt's mask and its sample. Only where a subclass has made the row must its lengths be told from ids."""
        pad_id, stop_ids = padding_id(self.tokenizer), self.rlhf_engine.sampling.stop_ids
        asked, rest = torch.tensor(row[: self._width]), row[self._width :]
        mask = self._masks.get(tuple(row[: self._width]), (asked != pad_id).cumsum(0) > 0)
        through_stop = next((at + 1 for at, token in enumerate(rest) if token in stop_ids), None)
        length = self._lengths.get(tuple(without_padding(row, pad_id))) or through_stop
        prompt, answer = asked[mask].tolist(), rest[:length] if length else without_padding(rest, pad_id)
        text = decode_answer(self.tokenizer, prompt, [token for token in answer if token not in stop_ids])
        stopped = bool(answer) and self._has_stopped(prompt, answer)
        return mask, PlainSample(prompt, answer, stopped, prompt_text=decode(self.tokenizer, prompt), answer_text=text)

    def _has_stopped(self, prompt: list[int], answer: list[int]) -> bool:
        sampling = self.rlhf_engine.sampling
        return answer[-1] in sampling.stop_ids or bool(sampling.find_stop and sampling.find_stop(prompt, answer))

    def generate_experience(self, prompts: Tensor, mask: Tensor, step: int) -> dict[str, Tensor]:
        """Answers padded prompts. The result has a row for each that `_generate_sequence` gives with an answer."""
        self._follow_attributes()
        config, learner, started = self.config, self.learner, time.perf_counter()
        learner.clock.seconds.clear()
        self._masks, self._lengths = {}, {}
        self._note_prompts(prompts, mask)
        with torch.no_grad():
            rows = self._generate_sequence(prompts, mask, step)
        self.generate_time = ranks.seconds_since(started)
        read = [] if rows is None else [(row, *self._read_row(row)) for row in rows.tolist()]
        read = [(row[: self._width], mask, sample) for row, mask, sample in read if sample.answer]
        self._require_equal_batches(len(read), len(prompts) * config.samples_per_prompt)
        samples, place = _of_all_ranks([sample for _, _, sample in read])
        learner.score(samples)
        learner.calibrate_value_head(samples)
        learner.remember_old(samples)
        if config.print_answers and step % config.print_answers_interval == 0:
            print_answers(samples, step)
        asked, masks = prompts.new_tensor([row for row, _, _ in read]), torch.stack([mask for _, mask, _ in read])
        return to_padded(samples[place], asked, masks, padding_id(self.tokenizer))

    def _require_equal_batches(self, kept: int, sampled: int) -> None:
        """Ranks that call `train_rlhf` unequally often would wait for each other for ever."""
        counts, size = ranks.gather((kept, sampled)), self.config.per_device_training_batch_size
        rows = [own for own, _ in counts]
        is_thinned = any(own != before for own, before in counts)
        if is_thinned and (not all(rows) or len({math.ceil(own / size) for own in rows}) > 1):
            raise UserError(
                f"_generate_sequence left the ranks {rows} answers, but each needs the same number of training "
                f"batches of up to {size}, and at least one. Give unwanted answers a low reward instead."
            )

    def train_rlhf(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Queues a batch, and updates every `--gradient_accumulation_steps` calls. Returns actor and critic loss."""
        self._follow_attributes()
        batch, place = _of_all_ranks(from_padded(inputs, self._has_stopped))
        if self.config.advantage_estimator != "gae" and len(inputs["rewards"]) % self.config.samples_per_prompt:
            raise ValueError("Under RLOO and GRPO, a batch must hold all the answers to each of its prompts.")
        for sample in batch:
            # The two parts of a score cannot be told apart here, and a function's part is not clipped by default.
            self.learner.rewards.finish(sample, by_model=0.0 if self.config.reward_function else sample.score)
        if self._edited if self._batches else changed_methods(self):  # all the batches of an update go one way
            self._edited.append(EditedBatch(self, self.learner, inputs, batch, place))
        else:
            self.learner.compare_answers(batch)
        self._batches.append(batch)
        if self._is_due() and not self._waits_for_text():
            self.flush()
            losses = [self.metrics["actor_loss"], self.metrics["critic_loss"] or 0.0]
        else:
            losses = self._current_losses(batch)
        return torch.tensor(losses[0], device=ranks.device()), torch.tensor(losses[1], device=ranks.device())

    def _current_losses(self, batch: list[Sample]) -> list[float]:
        if self._edited:
            given, names = [self.learner.given_losses[sample] for sample in batch], ("actor_loss", "critic_loss")
            values = [[losses[name].value if name in losses else 0.0 for name in names] for losses in given]
            return np.average(values, 0, answer_lengths(batch)).tolist()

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
            if self._edited and self.config.whiten_advantages:
                whiten(self._edited)
            outcome, self.metrics = self.learner.update(batches, blocks=blocks, unsup_coef=self._unsup_coef)
            self._edited, self.learner.given_losses = [], {}
            if self.config.target_kl:
                self.kl_ctl = self._followed["kl_ctl"] = self.learner.kl_ctl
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

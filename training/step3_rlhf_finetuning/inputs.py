"""Which models step 3 needs, decided from configs and tokenizers before any weight loads."""

from dataclasses import replace
from typing import Any

from dschat.utils.data.format import Format
from dschat.utils.data.reward_format import RewardFormat
from dschat.utils.data.sources import prompt_record
from dschat.utils.data.tokenizing import Purpose, RowEncoder
from dschat.utils.data.tool_turns import ToolTurns
from dschat.utils.errors import UserError
from dschat.utils.memory.workload import Rollouts, Workload
from dschat.utils.model.families import text_config
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import (
    NoTokenizer,
    Tokenizer,
    choose_ending,
    find_unless_planning,
    same_tokens,
    vocabulary_size,
)
from dschat.utils.model.reward_reader import RewardReader
from dschat.utils.model.spec import ModelSpec

from .flags import RLHFConfig
from .schedule import Schedule

PROMPTS = Purpose("prompts", step=3, answers=0)


class Inputs:
    def __init__(
        self,
        config: RLHFConfig,
        tokenizer: Tokenizer | None = None,
        planning: bool = False,
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        """`tools` are the descriptions of those that the actor may call."""
        trust = config.trust_remote_code
        self.actor = ModelSource(config.actor_model_name_or_path, "--actor_model_name_or_path", trust, planning)
        self._check_length(ModelSpec("actor", self.actor, "language"), config)
        self.tokenizer = (
            find_unless_planning(self.actor, config.tokenizer_name_or_path) if tokenizer is None else tokenizer
        )
        self.ending = choose_ending(self.tokenizer, self.actor, config.eos_token, config.added_token)
        saved = Format.saved(self.actor.record, self.tokenizer)
        self.format = replace(saved, stop_ids=self.ending.stop_ids, tools=tools or None).with_flags(config)
        has_template = self.tokenizer is not None and self.tokenizer.chat_template
        prefers_chat = config.has_episodes or (config.prefers_chat and (saved.has_chats or not self.actor.record))
        if prefers_chat and has_template and not self.format.prompt_format:
            self.format = replace(self.format, prompt_format="chat")
        self.tool_turns = ToolTurns(self.format) if tools else None
        stops = (*self.format.all_stop_ids, self.ending.former, self.tool_turns.closing_id if self.tool_turns else None)
        self.stop_ids = tuple({token for token in stops if token is not None})
        self.teacher = self._teacher(config, planning) if config.teacher_model_name_or_path else None
        self.record = prompt_record(config, self.actor.record) | self.format.record(saved.has_chats)
        self.notes: tuple[str, ...] = ()
        self.reader: RewardReader | None = None
        self.reward_format: RewardFormat | None = None
        self.reads_actor_tokens = False
        if config.critic_model_name_or_path:
            source = ModelSource(config.critic_model_name_or_path, "--critic_model_name_or_path", trust, planning)
            own = find_unless_planning(source, config.critic_tokenizer_name_or_path, "--critic_tokenizer_name_or_path")
            self.reader = RewardReader(source, own, config.reward_label, config.added_token)
            self.reads_actor_tokens = self.reader.is_causal and self._shares_tokens(self.reader)
            self.reward_format = RewardFormat(self.reader, self.format)

    def _teacher(self, config: RLHFConfig, planning: bool) -> ModelSpec:
        name, flag = config.teacher_model_name_or_path or "", "--teacher_model_name_or_path"
        source = ModelSource(name, flag, config.trust_remote_code, planning)
        try:
            own = find_unless_planning(source, None)
        except NoTokenizer:
            raise UserError(f"{source.label} has no tokenizer, so its vocabulary cannot be checked.") from None
        if own is not None and self.tokenizer is not None:
            ours, theirs = self.tokenizer.get_vocab(), own.get_vocab()
            if differing := sorted({token for token, _ in ours.items() ^ theirs.items()}):
                raise UserError(
                    f"{source.label} has another vocabulary than {self.actor.label}: {len(theirs):,} tokens against "
                    f"{len(ours):,}, of which {len(differing):,} differ, such as {differing[0]!r}. A teacher scores "
                    "the actor's own tokens, so choose one with the same tokenizer."
                )
        spec = ModelSpec("teacher", source, "language", vocabulary_size(self.tokenizer))
        self._check_length(spec, config)
        return spec

    def encoder(self, config: RLHFConfig) -> RowEncoder:
        keep_columns = bool(config.reward_function) or config.has_episodes
        limit, split = config.max_prompt_seq_len, config.split_special_tokens
        encoder = RowEncoder(self.tokenizer, PROMPTS, limit, split, keep_columns)
        if reward := self.reward_format:
            return replace(encoder, keeps_conversation=reward.differs_from(self.format, self.reads_actor_tokens))
        return encoder

    def judges(self, config: RLHFConfig) -> dict[str, ModelSpec]:
        """The frozen models that score the actor's answers, by role."""
        models = {}
        if self.teacher:
            stage = 3 if config.actor_zero_stage == 3 else 0
            models["teacher"] = replace(self.teacher, zero_stage=stage, offload=config.offload_reference_model)
        if self.reader:
            stage = 3 if config.critic_zero_stage == 3 else 0
            models["reward"] = replace(self.reader.spec, zero_stage=stage, offload=config.offload_reward_model)
        return models

    @staticmethod
    def rollouts(config: RLHFConfig, rows: int, group_size: int) -> Rollouts:
        lengths = config.max_prompt_seq_len, config.max_answer_seq_len
        gathers = None if config.gather_actor == "auto" else config.gather_actor == "yes"
        return Rollouts(*lengths, rows, config.rollout_batch_size, group_size, gathers)

    def _shares_tokens(self, reader: RewardReader) -> bool:
        if self.tokenizer is not None and reader.tokenizer is not None:
            return same_tokens(self.tokenizer, reader.tokenizer)
        actor, reward = text_config(self.actor.config), text_config(reader.source.config)
        same = (actor.model_type, actor.vocab_size) == (reward.model_type, reward.vocab_size)
        how = "equal, as family and vocabulary size agree" if same else "different, as family or vocabulary size differ"
        self.notes = (f"With no tokenizer files, the two tokenizers are taken as {how}.",)
        return same

    @staticmethod
    def _check_length(spec: ModelSpec, config: RLHFConfig) -> None:
        flags = (
            f"--max_prompt_seq_len {config.max_prompt_seq_len} plus --max_answer_seq_len {config.max_answer_seq_len}"
        )
        spec.check_length(config.sequence_tokens, flags)

    def workload(self, config: RLHFConfig) -> Workload:
        vocabulary = vocabulary_size(self.tokenizer)
        actor = ModelSpec.trained("actor", self.actor, "language", vocabulary, config, "actor_").ending_with(
            self.ending
        )
        models = {"actor": replace(actor, record=self.record)}
        outputs = {"actor": "actor"} | ({"actor_ema": "actor_ema"} if config.enable_ema else {})
        if config.kl_ctl:
            models["reference"] = actor.as_reference(config.offload_reference_model)
        models |= self.judges(config)
        if config.advantage_estimator == "gae":
            outputs["critic"] = "critic"
            if self.reader and self.reads_actor_tokens:
                critic = ModelSpec.trained("critic", self.reader.source, "value", vocabulary, config, "critic_")
                record = self.record | {"closing_text": self.reader.closing_text}
                models["critic"] = replace(critic, label=self.reader.spec.label, record=record)
                self._check_length(critic, config)
        rows = Schedule(config, prompts=1, ranks=1).most_prompts_at_once * config.samples_per_prompt
        items = config.per_device_training_batch_size * config.gradient_accumulation_steps
        if config.ppo_epochs == 1:
            items = min(items, rows)
        rollouts = self.rollouts(config, rows, config.samples_per_prompt)
        return Workload(models, outputs, items, config.sequence_tokens, 1, rollouts, config.enable_ema, self.notes)

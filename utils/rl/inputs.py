"""Which models step 3 needs, and how they read its rows. All is decided before any weight loads."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dschat.utils import log
from dschat.utils.data.format import Format
from dschat.utils.data.purposes import PROMPTS
from dschat.utils.data.responses import ResponseReader, choose_reader
from dschat.utils.data.reward_format import RewardFormat
from dschat.utils.data.rows import Data
from dschat.utils.data.sources import prompt_record
from dschat.utils.data.tokenizing import RowEncoder
from dschat.utils.data.tool_turns import ToolTurns
from dschat.utils.errors import UserError
from dschat.utils.flags.models import trained_spec
from dschat.utils.flags.rl import RLConfig
from dschat.utils.model.families import position_limit, text_config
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
from dschat.utils.model.spec import ModelSpec, require_four_bit
from dschat.utils.plan.machine import Machine
from dschat.utils.plan.workload import JudgeLoad, RolloutLoad, Workload
from dschat.utils.rl.agents.agent import Agent
from dschat.utils.rl.judge.judge import JudgeSetup
from dschat.utils.rl.schedule import Schedule
from dschat.utils.rl.tools.toolbox import Toolbox
from dschat.utils.rollout.sampling import FindStop, tokens_through_stop
from dschat.utils.runtime.lengths import assumed_lengths, limits_to_try, settle_first_that_fits
from dschat.utils.runtime.outlook import Outlook, usual_lengths

OBSERVATION_TOKENS = 1024  # of room in a prompt, for what an environment's reset or an agent adds
EVAL_ANSWERS_AT_ONCE = 1024  # for each rank, in an evaluation
EVAL_ANSWERS_A_SLOT = 4  # where --rollout_batch_size is given


class Inputs:
    """The sources, tokenizers and formats of a run's models. In a plan, a model may lack its tokenizer."""

    def __init__(self, config: RLConfig, tokenizer: Tokenizer | None = None, toolbox: Toolbox | None = None) -> None:
        self.toolbox = toolbox
        self.notes: tuple[str, ...] = ()  # what a plan has had to assume
        self.positions = sys.maxsize  # the fewest of any model that reads the actor's tokens
        self.actor = _source(config, "actor_model_name_or_path").scale_rope(config.rope_scaling)
        self._check_length(ModelSpec("actor", self.actor, "language"), config)
        if tokenizer is None:
            tokenizer = find_unless_planning(self.actor, config.tokenizer_name_or_path)
        self.tokenizer = tokenizer
        self.ending = choose_ending(self.tokenizer, self.actor, config.eos_token, config.added_token)

        saved = Format.saved(self.actor.record, self.tokenizer)
        self.format = self._choose_format(saved, config)
        self.tool_turns = ToolTurns(self.format) if self.format.tools else None
        self.response_reader = self._choose_response_reader(config)
        stops = [*self.format.all_stop_ids, self.ending.former]
        self.stop_ids = tuple({token for token in stops if isinstance(token, int)})
        # What is saved with the actor, for the steps after this one:
        self.record = prompt_record(config, self.actor.record) | self.format.record(saved.has_chats)

        self.agent = (
            Agent(config, self.format, self.actor.config.model_type)
            if config.agent and not config.is_planning
            else None
        )
        self.teacher = self._teacher(config) if config.teacher_model_name_or_path else None
        self.judge = JudgeSetup.of(config)
        if config.judge_url or config.agent:
            self.notes += ("The time leaves out any wait for an agent, or for a judge behind a URL.",)
        self.reader: RewardReader | None = None
        self.reward_format: RewardFormat | None = None
        self.reads_actor_tokens = False  # whether the reward model does, and so can be the start of a critic
        if config.critic_model_name_or_path:
            self._read_reward_model(config)
        if config.is_planning and config.needs_reward and not (config.has_reward or self.teacher):
            self.notes += (
                "No reward is given, so this counts no reward model or critic. To plan those, give "
                "--critic_model_name_or_path.",
            )

    def _choose_format(self, saved: Format, config: RLConfig) -> Format:
        tools = self.toolbox.schemas if self.toolbox else None
        format = replace(saved, stop_ids=self.ending.stop_ids, tools=tools or None).with_flags(config)
        format = replace(format, awaits_observation=bool(config.environment or config.agent))
        can_chat = self.tokenizer is not None and self.tokenizer.chat_template
        if config.has_episodes and not format.prompt_format and can_chat:
            return replace(format, prompt_format="chat")
        return format

    def _choose_response_reader(self, config: RLConfig) -> ResponseReader | None:
        if self.tokenizer is None or not self.tokenizer.chat_template:
            if config.response_template and self.tokenizer is not None:
                raise UserError(
                    "--response_template reads the turns of a chat, but the tokenizer has no chat template."
                )
            return None
        if self.tool_turns and not config.stop_strings:
            self.tool_turns.require_a_stop_after_calls()
        reader = choose_reader(self.format, self.actor.config.model_type, config.response_template)
        if reader:
            log.say(f"The actor's turns are read by {reader.name}.")
        return reader

    def _teacher(self, config: RLConfig) -> ModelSpec:
        source = _source(config, "teacher_model_name_or_path")
        try:
            tokenizer = find_unless_planning(source, None)
        except NoTokenizer:
            raise UserError(f"{source.label} has no tokenizer, so its vocabulary cannot be checked.") from None
        if tokenizer is not None and self.tokenizer is not None:
            actors = self.tokenizer.get_vocab()
            teachers = tokenizer.get_vocab()
            differing = sorted({token for token, _ in actors.items() ^ teachers.items()})
            if differing:
                raise UserError(
                    f"{source.label} has another vocabulary than {self.actor.label}: {len(teachers):,} tokens against "
                    f"{len(actors):,}, of which {len(differing):,} differ, such as {differing[0]!r}. A teacher scores "
                    "the actor's own tokens, so choose one with the same tokenizer."
                )
        spec = ModelSpec("teacher", source, "language", vocabulary_size(self.tokenizer), only_real_tokens=True)
        self._check_length(spec, config)
        return spec

    def _read_reward_model(self, config: RLConfig) -> None:
        source = _source(config, "critic_model_name_or_path")
        tokenizer = find_unless_planning(
            source, config.critic_tokenizer_name_or_path, "--critic_tokenizer_name_or_path"
        )
        self.reader = RewardReader(source, tokenizer, config.reward_label, config.added_token)
        self.reads_actor_tokens = self.reader.is_causal and self._shares_tokens(self.reader)
        self.reward_format = RewardFormat(self.reader, self.format)
        if self.reads_actor_tokens and config.has_critic:
            self._check_length(ModelSpec("critic", source, "value"), config)

    def _shares_tokens(self, reader: RewardReader) -> bool:
        if self.tokenizer is not None and reader.tokenizer is not None:
            return same_tokens(self.tokenizer, reader.tokenizer)
        actor = text_config(self.actor.config)
        reward = text_config(reader.source.config)
        same = actor.model_type == reward.model_type and actor.vocab_size == reward.vocab_size
        how = "equal, as family and vocabulary size agree" if same else "different, as family or vocabulary size differ"
        self.notes += (f"With no tokenizer files, the two tokenizers are taken as {how}.",)
        return same

    def _check_length(self, spec: ModelSpec, config: RLConfig) -> None:
        """Refuses lengths that this model cannot read. Those that are still open first shrink to fit it."""
        self.positions = min(self.positions, position_limit(spec.source.config) or sys.maxsize)
        if config.is_open("max_prompt_seq_len"):
            answer = self.positions // 2 if config.is_open("max_answer_seq_len") else config.max_answer_seq_len
            config.assume(max_prompt_seq_len=max(1, min(config.max_prompt_seq_len, self.positions - answer)))
        if config.is_open("max_answer_seq_len"):
            room = max(1, self.positions - config.max_prompt_seq_len)
            config.assume(max_answer_seq_len=min(config.max_answer_seq_len, room))
        flags = (
            f"--max_prompt_seq_len {config.max_prompt_seq_len} plus --max_answer_seq_len {config.max_answer_seq_len}"
        )
        spec.check_length(config.sequence_tokens, flags)

    def stop_finder(self, stop_strings: Sequence[str]) -> FindStop | None:
        """What `Sampling.find_stop` takes for these strings, in which \\n stands for a newline."""
        stops = [text.replace("\\n", "\n") for text in stop_strings]
        return partial(tokens_through_stop, self.tokenizer, stops) if stops else None

    def encoder(self, config: RLConfig) -> RowEncoder:
        encoder = RowEncoder(
            self.tokenizer,
            PROMPTS,
            config.max_prompt_seq_len,
            split_special_tokens=config.split_special_tokens,
            keep_columns=bool(config.reward_function or config.judge_model)
            or config.has_episodes
            or config.keeps_columns,
        )
        if not self.reward_format:
            return encoder
        return replace(
            encoder, keeps_conversation=self.reward_format.differs_from(self.format, self.reads_actor_tokens)
        )

    def data(self, config: RLConfig, trains: bool = True, machine: Machine | None = None) -> Data:
        """Reads the data, and settles the lengths that are open, from the prompts, the positions and the plan."""
        data = Data(config, self.encoder(config), self.format, trains=trains)
        is_prompt_open = config.is_open("max_prompt_seq_len")
        is_answer_open = config.is_open("max_answer_seq_len")
        if not is_prompt_open and not is_answer_open:
            return data
        answers = config.answer_tokens if is_answer_open else (config.max_answer_seq_len,)
        prompts = [config.max_prompt_seq_len]
        if is_prompt_open:
            least_answer = min(answers[-1], self.positions // 4) if is_answer_open else answers[0]
            room = self.positions - least_answer
            observation = min(OBSERVATION_TOKENS, room // 2) if config.environment or config.agent else 0
            prompts = [limit + observation for limit in limits_to_try(data.lengths(), room - observation)]
        choices = [
            {"max_prompt_seq_len": prompt, "max_answer_seq_len": min(answer, self.positions - prompt)}
            for answer in answers
            for prompt in prompts
        ]
        settle_first_that_fits(config, self.workload, choices, machine)
        return data

    def outlook(self, config: RLConfig, machine: Machine) -> Outlook:
        """Reads the data for a plan, as a run on that machine would."""
        prompts, _ = self.data(config, machine=machine).rows(config.max_prompt_seq_len)
        updates = Schedule(config, len(prompts), machine.ranks).updates
        return Outlook(updates, usual_lengths(prompts, config.max_answer_seq_len))

    def workload(self, config: RLConfig) -> Workload:
        """What the plan needs to know. The plan also asks with other flags than the run's."""
        vocabulary = vocabulary_size(self.tokenizer)
        actor = trained_spec("actor", self.actor, "language", config, vocabulary=vocabulary, prefix="actor_")
        actor = replace(actor.ending_with(self.ending), only_real_tokens=True)
        models = {"actor": replace(actor, record=self.record)}
        outputs = {"actor": "actor"}
        if config.enable_ema:
            outputs["actor_ema"] = "actor_ema"
        if config.kl_ctl:
            models["reference"] = actor.as_reference(config.offload_reference_model)
        models |= self._scoring_models(config)
        if config.has_critic:
            outputs["critic"] = "critic"
        if config.has_critic and self.reader and self.reads_actor_tokens:
            critic = trained_spec(
                "critic", self.reader.source, "value", config, vocabulary=vocabulary, prefix="critic_"
            )
            record = self.record | {"closing_text": self.reader.closing_text}
            models["critic"] = replace(critic, label=self.reader.spec.label, record=record)

        rows = Schedule(config, prompts=1, ranks=1).most_prompts_at_once * config.samples_per_prompt
        items = config.per_device_training_batch_size * config.gradient_accumulation_steps
        if config.ppo_epochs == 1:
            items = min(items, rows)
        stale_share = 1 - items / rows if config.ppo_epochs == 1 else 1.0
        if config.round_tokens:  # an answer of full length lasts so many rounds, and is half written on average
            rounds = math.ceil(config.max_answer_seq_len / config.round_tokens)
            rows *= 1 + rounds // 2
        rollouts = _rollout_load(config, rows, items / config.ppo_epochs, config.samples_per_prompt)
        return Workload(
            models,
            outputs,
            items=items,
            sequence_tokens=config.sequence_tokens,
            sequences_per_item=math.ceil(config.episode_tokens / config.sequence_tokens),
            rollouts=replace(rollouts, stale_share=stale_share),
            has_ema=config.enable_ema,
            has_text=bool(config.unsupervised_dataset_name),
            judge=self._judge_load(config),
            notes=self.notes + assumed_lengths(config, "max_prompt_seq_len", "max_answer_seq_len"),
        )

    def _scoring_models(self, config: RLConfig) -> dict[str, ModelSpec]:
        """The frozen models that score the actor's answers, by role."""
        models = {}
        if self.teacher:
            stage = _frozen_stage(config.actor_zero_stage)
            models["teacher"] = replace(self.teacher, zero_stage=stage, offload=config.offload_reference_model)
        if self.reader:
            stage = _frozen_stage(config.critic_zero_stage)
            models["reward"] = replace(self.reader.spec, zero_stage=stage, offload=config.offload_reward_model)
        return models | self.judge.specs(config) if self.judge else models

    def _judge_load(self, config: RLConfig) -> JudgeLoad | None:
        group_size = max(config.samples_per_prompt, config.eval_samples)
        return self.judge.load_on_memory(config, group_size) if self.judge else None


class EvalInputs(Inputs):
    """The inputs of `dschat eval`, whose actor is frozen."""

    def workload(self, config: RLConfig) -> Workload:
        stage = _frozen_stage(config.actor_zero_stage)
        if config.load_in_4bit:
            require_four_bit(self.actor, stage, "actor_")
        actor = ModelSpec(
            "actor",
            self.actor,
            "language",
            vocabulary=vocabulary_size(self.tokenizer),
            zero_stage=stage,
            four_bit=config.load_in_4bit,
            only_real_tokens=True,
        )
        rows = self.prompts_at_once(config) * config.eval_samples
        return Workload(
            {"actor": actor} | self._scoring_models(config),
            outputs={},
            items=rows,
            sequence_tokens=config.sequence_tokens,
            sequences_per_item=math.ceil(config.episode_tokens / config.sequence_tokens),
            rollouts=_rollout_load(config, rows, rows, config.eval_samples),
            judge=self._judge_load(config),
            notes=self.notes + assumed_lengths(config, "max_prompt_seq_len", "max_answer_seq_len"),
        )

    @staticmethod
    def prompts_at_once(config: RLConfig) -> int:
        answers = min(EVAL_ANSWERS_AT_ONCE, EVAL_ANSWERS_A_SLOT * (config.rollout_batch_size or EVAL_ANSWERS_AT_ONCE))
        return max(1, answers // config.eval_samples)


def _source(config: RLConfig, flag: str) -> ModelSource:
    return ModelSource(getattr(config, flag), f"--{flag}", config.trust_remote_code, config.is_planning)


def _frozen_stage(stage: int) -> int:
    """Only stage 3 shards anything that a frozen model has."""
    return 3 if stage == 3 else 0


def _rollout_load(config: RLConfig, rows: int, rows_per_update: float, group_size: int) -> RolloutLoad:
    return RolloutLoad(
        prompt_tokens=config.max_prompt_seq_len,
        answer_tokens=config.max_answer_seq_len,
        rows=rows,
        rows_per_update=rows_per_update,
        most_slots=config.rollout_batch_size,
        group_size=group_size,
        gathers_actor=None if config.gather_actor == "auto" else config.gather_actor == "yes",
        draft_tokens=config.draft_tokens,
    )

"""The scorers that a run's flags ask for: its reward model, its reward functions, its judge and its environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

from transformers import TrainerState

from dschat.utils import log
from dschat.utils.data.conversation import Conversation
from dschat.utils.engine.batches import Datum
from dschat.utils.job import ranks
from dschat.utils.rl.judge.scorer import judge_scorer
from dschat.utils.rl.models import Models
from dschat.utils.rl.rewards.functions import RewardFunctions
from dschat.utils.rl.rewards.marks import HUNG, Mark, describe_row
from dschat.utils.rl.rewards.scoring import Scorer
from dschat.utils.rl.samples import Sample
from dschat.utils.rl.schedule import Schedule
from dschat.utils.rl.state import LearningState


@dataclass(frozen=True)
class RewardSources:
    """A `Scorer` for each source of reward that the flags name."""

    model: Scorer | None
    functions: list[Scorer]  # and after them any judge
    environment: Scorer | None  # or the agent

    @staticmethod
    def of(
        models: Models, functions: RewardFunctions | None, state: LearningState, schedule: Schedule
    ) -> "RewardSources":
        def by_model(samples: Sequence[Sample]) -> Callable[[], list[float]]:
            """The pass is put off until the reward functions have been started."""
            return partial(_reward_model_scores, models, state, samples)

        scorers = _function_scorers(functions, state, schedule) if functions else []
        if models.judge:
            scorers.append(judge_scorer(models.judge, schedule.config.seed))
        environment = None
        if models.inputs.agent:
            environment = Scorer(models.inputs.agent.name, 1.0, _agent_scores)
        elif models.tool_use and models.tool_use.toolbox.reward_name:
            environment = Scorer(models.tool_use.toolbox.reward_name, 1.0, _environment_scores)
        return RewardSources(
            model=Scorer("model", 1.0, by_model, state.clipped) if models.reward else None,
            functions=scorers,
            environment=environment,
        )


def _agent_scores(samples: Sequence[Sample]) -> list[Mark]:
    return [dict(sample.episode.agent.mark) for sample in samples if sample.episode and sample.episode.agent]


def _environment_scores(samples: Sequence[Sample]) -> list[Mark]:
    marks = []
    for row, sample in enumerate(samples):
        assert sample.episode
        marks.append(HUNG if sample.episode.reward_hung else {"score": sample.episode.reward})
        if sample.episode.reward_hung:
            log.warn("The environment's get_reward hangs on some episodes, which go unscored. The log names them.")
            log.say(f"get_reward hung, so this episode has no score ({describe_row(samples, row)}).")
    return marks


def _trainer_state(state: LearningState, schedule: Schedule) -> SimpleNamespace:
    """It has the fields of transformers' own, which a worker would take seconds to import."""
    first_rank = ranks.rank() == 0
    filled = TrainerState(
        global_step=state.updates_done,
        max_steps=schedule.updates,
        epoch=schedule.position / schedule.prompts,
        num_train_epochs=schedule.config.num_train_epochs,
        is_world_process_zero=first_rank,
        is_local_process_zero=first_rank,
    )
    return SimpleNamespace(**vars(filled))


def _function_scorers(functions: RewardFunctions, state: LearningState, schedule: Schedule) -> list[Scorer]:
    """The functions share their workers, so the first scorer that is asked starts all of them."""

    @cache
    def started(*samples: Sample) -> Callable[[], list[tuple[Mark, ...]]]:
        return cache(functions.start(samples, _trainer_state(state, schedule)))

    def scores(number: int, samples: Sequence[Sample]) -> Callable[[], list[Mark]]:
        wait_for_marks = started(*samples)

        def marks_of_this_function() -> list[Mark]:
            started.cache_clear()
            return [marks[number] for marks in wait_for_marks()]

        return marks_of_this_function

    named = zip(functions.names, functions.weights, strict=True)
    return [Scorer(name, weight, partial(scores, number)) for number, (name, weight) in enumerate(named)]


def _reward_model_tokens(models: Models, sample: Sample) -> list[int]:
    inputs = models.inputs
    assert inputs.reader
    if sample.conversation and inputs.reward_format:
        return inputs.reward_format.tokens(Conversation.from_json(sample.conversation), sample.answer_text)
    actor_tokens = None
    if inputs.reads_actor_tokens:
        actor_tokens = sample.tokens[:-1] if sample.tokens[-1] in inputs.stop_ids else sample.tokens[:]
    return inputs.reader.tokens_of_rollout(sample.prompt_text + sample.answer_text, actor_tokens)


def _reward_model_scores(models: Models, state: LearningState, samples: Sequence[Sample]) -> list[float]:
    reader = models.inputs.reader
    assert models.reward and reader
    texts = ranks.concatenate([_reward_model_tokens(models, sample) for sample in ranks.share_of(samples)])
    too_long = sum(len(text) > reader.limit for text in texts)
    if too_long:
        state.texts_cut += too_long
        log.warn(
            f"Some texts exceed the reward model's {reader.limit} positions and lose their "
            "start; reward_texts_cut counts them."
        )
    fitted = [reader.fitted(text) for text in texts]
    predictions = models.reward.forward([Datum([text], [[len(text) - 1]]) for text in fitted], "reward pass")
    scores = [float(prediction.values[0][0]) for prediction in predictions]
    state.note_scores(scores, reader.source.record.get("usual_scores"))
    return scores

"""The public names. A recipe imports nothing else of dschat's, so a copy of it keeps working in later releases.

docs/python.md shows the primitives, and docs/editing.md the rest.
"""

from dschat.entry import configure_allocators
from dschat.tools.spot_checks import print_answers, print_scores
from dschat.utils import log
from dschat.utils.configs import EOT_TOKEN
from dschat.utils.data import purposes
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.engine.batches import Batch, Datum, Loss
from dschat.utils.engine.predictor import Prediction, Predictor
from dschat.utils.engine.trainer import StepResult, Trainer
from dschat.utils.errors import UserError
from dschat.utils.flags.parser import Topic, flag, flag_of
from dschat.utils.flags.rl import RLConfig
from dschat.utils.flags.shared import Scheduler, SupervisedConfig
from dschat.utils.packing import on_device
from dschat.utils.rl.eval_run import EvalRun
from dschat.utils.rl.evaluation import ScoreSamples
from dschat.utils.rl.inputs import EvalInputs, Inputs
from dschat.utils.rl.models import ModelLoader, Models
from dschat.utils.rl.rewards.scoring import Scorer, run_scorers
from dschat.utils.rl.rewards.sources import RewardSources
from dschat.utils.rl.rollouts import roll_out
from dschat.utils.rl.run import RLRun
from dschat.utils.rl.sample_run import SampleRun
from dschat.utils.rl.samples import Experience, Sample, answer_lengths, in_groups, joined, split_answers
from dschat.utils.rl.state import LearningState
from dschat.utils.rollout.sampler import Sampler
from dschat.utils.rollout.sampling import Answer, Request, Sampling
from dschat.utils.runtime.loading import TrainerConfig, load_trainer
from dschat.utils.runtime.recipe import Recipe
from dschat.utils.runtime.run import Run, started
from dschat.utils.runtime.supervised import HeldOutLoss, SupervisedInputs, SupervisedRun

__all__ = [
    # The primitives
    "load_trainer",
    "TrainerConfig",
    "Trainer",
    "StepResult",
    "Predictor",
    "Prediction",
    "Datum",
    "Batch",
    "Loss",
    "Sampler",
    "Sampling",
    "Request",
    "Answer",
    # For any recipe
    "Recipe",
    "Run",
    "started",
    "flag",
    "flag_of",
    "Topic",
    "Scheduler",
    "UserError",
    "log",
    "on_device",
    # For steps 1 and 2 and DPO
    "SupervisedConfig",
    "SupervisedInputs",
    "SupervisedRun",
    "HeldOutLoss",
    "Encoded",
    "purposes",
    "EOT_TOKEN",
    "print_answers",
    "print_scores",
    # For step 3
    "RLConfig",
    "Inputs",
    "EvalInputs",
    "RLRun",
    "EvalRun",
    "SampleRun",
    "ModelLoader",
    "Models",
    "LearningState",
    "roll_out",
    "Sample",
    "Experience",
    "answer_lengths",
    "in_groups",
    "joined",
    "split_answers",
    "Scorer",
    "run_scorers",
    "RewardSources",
    "ScoreSamples",
]

configure_allocators()  # on import, since a program may use the card before it loads a model

"""The path under which DeepSpeed-Chat's scripts import `dschat.compat.ppo_trainer`."""

from dschat.compat.ppo_trainer import DeepSpeedPPOTrainer, DeepSpeedPPOTrainerUnsupervised

__all__ = ["DeepSpeedPPOTrainer", "DeepSpeedPPOTrainerUnsupervised"]

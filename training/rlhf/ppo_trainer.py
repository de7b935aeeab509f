from dschat.step3_rlhf_finetuning.ppo_trainer import DeepSpeedPPOTrainer, DeepSpeedPPOTrainerUnsupervised

__all__ = ["DeepSpeedPPOTrainer", "DeepSpeedPPOTrainerUnsupervised"]

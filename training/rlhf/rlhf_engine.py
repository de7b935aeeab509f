from dschat.step3_rlhf_finetuning.rlhf_engine import DeepSpeedRLHFEngine

__all__ = ["DeepSpeedRLHFEngine"]

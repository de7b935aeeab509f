"""What to say of a flag that we do not have. Other trainers' names go by their meaning, and never by their spelling."""

import difflib
from collections.abc import Collection

# Our flag for each name from TRL, transformers' Trainer and others. It is suggested only in the commands that have it.
EQUIVALENTS = {
    "dataset_name": "--data_path",
    "dataset_config": "--data_path NAME:CONFIGURATION",
    "dataset_train_split": "--data_path NAME@SPLIT",
    "dataset_test_split": "--eval_data_path NAME@SPLIT",
    "dataset_text_field": "--prompt_column",
    "chat_template_path": "--chat_template",
    "max_length": "--max_seq_len",
    "max_seq_length": "--max_seq_len",
    "model_max_length": "--max_seq_len",
    "max_prompt_length": "--max_prompt_seq_len",
    "max_completion_length": "--max_answer_seq_len",
    "response_length": "--max_answer_seq_len",
    "max_new_tokens": "--max_answer_seq_len",
    "num_generations": "--samples_per_prompt",
    "num_generations_eval": "--eval_samples",
    "num_iterations": "--ppo_epochs",
    "num_ppo_epochs": "--ppo_epochs",
    "loss_type": "--preference_loss",
    "rpo_alpha": "--sft_weight",
    "reward_funcs": "--reward_function",
    "reward_model_path": "--critic_model_name_or_path",
    "reward_model_name_or_path": "--critic_model_name_or_path",
    "beta": "--kl_ctl",
    "kl_coef": "--kl_ctl",
    "epsilon": "--cliprange",
    "epsilon_high": "--cliprange_high",
    "scale_rewards": "--advantage_scale",
    "importance_sampling_level": "--policy_loss, where gspo is the level of the sequence",
    "vllm_importance_sampling_cap": "--sampler_weight_cap",
    "max_tool_calling_iterations": "--max_turns, which counts the last turn too",
    "log_completions": "--save_rollouts",
    "completion_only_loss": "--loss_on answer",
    "assistant_only_loss": "--loss_on assistant",
    "use_peft": "--lora_dim, which switches LoRA on",
    "lora_r": "--lora_dim",
    "lora_target_modules": "--lora_module_name, with commas",
    "bf16": "--dtype bf16",
    "fp16": "--dtype fp16",
    "torch_dtype": "--dtype",
    "torch_compile": "--compile_layers",
    "gradient_checkpointing": "--recompute_layers, which is planned unless you give it",
    "fsdp": "--zero_stage 3",
    "fsdp_config": "--zero_stage 3",
    "fsdp_transformer_layer_cls_to_wrap": "--zero_stage 3, which finds the layers itself",
    "epochs": "--num_train_epochs",
    "num_epochs": "--num_train_epochs",
    "lr": "--learning_rate",
    "warmup_steps": "--num_warmup_steps",
    "adam_beta1": "--adam_betas",
    "adam_beta2": "--adam_betas",
    "data_seed": "--seed",
    "save_strategy": "--save_steps",
    "resume_from_checkpoint": "--resume",
    "load_best_model_at_end": "--keep_best, and then dschat export",
    "eval_strategy": "--eval_steps",
    "evaluation_strategy": "--eval_steps",
    "report_to": "--enable_tensorboard or --enable_wandb",
    "logging_dir": "--tensorboard_path",
}
# A flag whose name starts with one of these keys can be left out, for the reason given.
NEEDLESS = {
    "use_vllm": "rollouts run on dschat's own decoder",
    "vllm_": "rollouts run on dschat's own decoder",
    "packing": "rows are never padded",
    "padding_free": "rows are never padded",
    "attn_implementation": "dschat chooses its kernels",
    "use_liger": "dschat chooses its kernels",
    "tf32": "dschat chooses its kernels",
    "gradient_checkpointing_kwargs": "layers are recomputed where memory requires it",
    "per_device_eval_batch_size": "the plan sizes an evaluation's batches",
    "logging_": "metrics.jsonl has every update",
    "remove_unused_columns": "reward functions get every column",
    "dataset_num_proc": "the tokenizer uses all cores itself",
    "dataloader_": "rows are read from a mapped file",
    "card": "only dschat plan takes it, and a run measures the card that it has",
    "overwrite_output_dir": "a finished run moves into earlier-runs/",
}


def _is_typo_of(typed: str, name: str) -> bool:
    """Allows one wrong, missing, added or swapped letter. Two could make the opposite, as min_steps is of max_steps."""
    if abs(len(typed) - len(name)) > 1:
        return False
    blocks = difflib.SequenceMatcher(None, typed, name).get_matching_blocks()
    matched = sum(block.size for block in blocks)
    return max(len(typed), len(name)) - matched <= 1


def hint(name: str, flags: Collection[str]) -> str:
    """Returns advice on an unknown flag. Its `name` has no leading dashes, while the command's `flags` have theirs."""
    equivalent = EQUIVALENTS.get(name)
    if equivalent:
        our_flag = equivalent.split()[0].rstrip(",")
        if our_flag in flags:
            return f"its equivalent here is {equivalent}"
    for prefix, reason in NEEDLESS.items():
        if name.startswith(prefix):
            return f"leave it out, since {reason}"
    if not equivalent:  # Another trainer's name is no typo of ours.
        for flag in flags:
            if _is_typo_of(name, flag[2:]):
                return f"did you mean {flag}?"
    return "this command has no such flag"

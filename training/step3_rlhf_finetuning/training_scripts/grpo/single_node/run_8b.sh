#!/usr/bin/env bash
# GRPO with Qwen/Qwen3-8B in full, on eight GPUs. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/grpo/single_node/run_8b.sh [MODEL] [DATA] [REWARD] [OUTPUT] [flags for grpo.py]
# Planned peak: 64 of 79 GiB per GPU, and 26 GiB of host RAM per node (estimates).
# By default it learns GSM8K, which needs `pip install math-verify`. A --reward_function among the flags adds to REWARD.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

MODEL=${positional[0]:-Qwen/Qwen3-8B}
DATA=${positional[1]:-openai/gsm8k:main}
REWARD=${positional[2]:-../../examples/gsm8k.py:correct}
OUTPUT=${positional[3]:-./output}

FLAGS=(
  --actor_model_name_or_path "$MODEL" --data_path "$DATA" --reward_function "$REWARD"
  --max_prompt_seq_len 512 --max_answer_seq_len 2048
  --per_device_generation_batch_size 8 --samples_per_prompt 8
  --actor_learning_rate 1e-6
  --output_dir "$OUTPUT"
)

plan_if_dry_run grpo.py --gpus 8 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed grpo.py "${FLAGS[@]}" "$@"

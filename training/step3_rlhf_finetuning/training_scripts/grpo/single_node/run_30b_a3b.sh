#!/usr/bin/env bash
# GRPO with Qwen/Qwen3-30B-A3B and LoRA, on eight GPUs. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/grpo/single_node/run_30b_a3b.sh [MODEL] [DATA] [REWARD] [OUTPUT] [flags for grpo.py]
# Planned peak: 71 of 79 GiB per GPU, and 457 GiB of host RAM per node (estimates).
# By default it learns GSM8K, which needs `pip install math-verify`. A --reward_function among the flags adds to REWARD.
set -e
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
MODEL=${given[0]:-Qwen/Qwen3-30B-A3B}
DATA=${given[1]:-openai/gsm8k:main}
REWARD=${given[2]:-../../examples/gsm8k.py:correct}
OUTPUT=${given[3]:-./output}

FLAGS=(
  --actor_model_name_or_path "$MODEL" --data_path "$DATA" --reward_function "$REWARD"
  --max_prompt_seq_len 512 --max_answer_seq_len 2048
  --per_device_generation_batch_size 4 --samples_per_prompt 8
  --actor_lora_dim 32 --lora_alpha 32 --actor_lora_learning_rate 1e-5
  --output_dir "$OUTPUT"
)

[[ -z $DRY_RUN ]] || exec python3 grpo.py --plan --gpus 8 "${FLAGS[@]}" "$@"
mkdir -p "$OUTPUT"
[[ ! -t 1 ]] || export DSCHAT_LOG_FILE="$OUTPUT/training.log"  # a terminal gets one short line an update
exec deepspeed grpo.py "${FLAGS[@]}" "$@" > >(tee -ia "$OUTPUT/training.log") 2>&1

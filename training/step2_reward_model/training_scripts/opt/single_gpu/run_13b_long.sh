#!/usr/bin/env bash
# Step 2 with facebook/opt-13b and LoRA, on one GPU. Run it from training/step2_reward_model:
#   bash training_scripts/opt/single_gpu/run_13b_long.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# Planned peak: 68 of 79 GiB per GPU, and 5 GiB of host RAM per node (estimates).
set -e
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
OUTPUT=${given[0]:-./output}
ZERO_STAGE=${given[1]:-0}

FLAGS=(
  --model_name_or_path facebook/opt-13b
  --data_path Dahoas/rm-static --data_split 2,4,4
  --max_seq_len 2048
  --per_device_train_batch_size 32
  --lora_dim 64 --only_optimize_lora --lora_learning_rate 5e-4 --learning_rate 5e-5
  --num_train_epochs 1 --lr_scheduler_type cosine --num_warmup_steps 10
  --zero_stage "$ZERO_STAGE" --dropout 0
  --output_dir "$OUTPUT"
)

[[ -z $DRY_RUN ]] || exec python3 main.py --plan --gpus 1 "${FLAGS[@]}" "$@"
mkdir -p "$OUTPUT"
[[ ! -t 1 ]] || export DSCHAT_LOG_FILE="$OUTPUT/training.log"  # a terminal gets one short line an update
exec deepspeed --num_gpus 1 main.py "${FLAGS[@]}" "$@" > >(tee -ia "$OUTPUT/training.log") 2>&1

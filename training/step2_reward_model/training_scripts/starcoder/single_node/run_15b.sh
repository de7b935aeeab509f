#!/usr/bin/env bash
# Step 2 with bigcode/starcoder, on one node. Run it from training/step2_reward_model:
#   bash training_scripts/starcoder/single_node/run_15b.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# Planned peak: 71 of 79 GiB per GPU, and 26 GiB of host RAM per node (estimates).
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

OUTPUT=${positional[0]:-./output}
ZERO_STAGE=${positional[1]}

FLAGS=(
  --model_name_or_path bigcode/starcoder
  --max_seq_len 2048
  --per_device_train_batch_size 4
  --learning_rate 1e-5
  --num_train_epochs 1 --lr_scheduler_type cosine
  ${ZERO_STAGE:+--zero_stage "$ZERO_STAGE"} --dropout 0
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 8 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed main.py "${FLAGS[@]}" "$@"

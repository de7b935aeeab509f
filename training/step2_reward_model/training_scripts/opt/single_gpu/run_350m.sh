#!/usr/bin/env bash
# Step 2 with facebook/opt-350m, on one GPU. Run it from training/step2_reward_model:
#   bash training_scripts/opt/single_gpu/run_350m.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
set -e
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
OUTPUT=${given[0]:-./output}
ZERO_STAGE=${given[1]:-0}

FLAGS=(
  --model_name_or_path facebook/opt-350m
  --gradient_accumulation_steps 4
  --weight_decay 0.1
  --dropout 0.0 --zero_stage "$ZERO_STAGE"
  --num_padding_at_beginning 1 --deepspeed
  --enable_tensorboard --tensorboard_path "$OUTPUT" --output_dir "$OUTPUT"
)

[[ -z $DRY_RUN ]] || exec python3 main.py --plan --gpus 1 "${FLAGS[@]}" "$@"
mkdir -p "$OUTPUT"
[[ ! -t 1 ]] || export DSCHAT_LOG_FILE="$OUTPUT/training.log"  # a terminal gets one short line an update
exec deepspeed --num_gpus 1 main.py "${FLAGS[@]}" "$@" > >(tee -ia "$OUTPUT/training.log") 2>&1

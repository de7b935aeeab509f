#!/usr/bin/env bash
# Step 2 with any model, on one GPU. Run it from training/step2_reward_model:
#   bash training_scripts/any_model/single_gpu/run.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# The flags must include --model_name_or_path.
# It trains in full; if that does not fit, the run says which flags to add.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

OUTPUT=${positional[0]:-./output}
ZERO_STAGE=${positional[1]}

FLAGS=(
  --per_device_train_batch_size 16
  --learning_rate 2e-5
  --num_train_epochs 1 --lr_scheduler_type cosine
  ${ZERO_STAGE:+--zero_stage "$ZERO_STAGE"} --dropout 0
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 1 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed --num_gpus 1 main.py "${FLAGS[@]}" "$@"

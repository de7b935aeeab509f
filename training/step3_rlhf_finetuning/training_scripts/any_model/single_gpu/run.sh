#!/usr/bin/env bash
# Step 3 with any model, on one GPU. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/any_model/single_gpu/run.sh ACTOR CRITIC [ACTOR_ZERO_STAGE] [CRITIC_ZERO_STAGE] [OUTPUT] [flags for main.py]
# It trains in full; if that does not fit, the run says which flags to add.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

ACTOR=${positional[0]:?"give the folder of step 1 as argument 1"}
CRITIC=${positional[1]:?"give the folder of step 2 as argument 2"}
ACTOR_ZERO_STAGE=${positional[2]}
CRITIC_ZERO_STAGE=${positional[3]}
OUTPUT=${positional[4]:-./output}

FLAGS=(
  --actor_model_name_or_path "$ACTOR" --critic_model_name_or_path "$CRITIC"
  --per_device_generation_batch_size 32 --per_device_training_batch_size 32
  --actor_learning_rate 2e-6 --critic_learning_rate 5e-6
  --lr_scheduler_type cosine
  ${ACTOR_ZERO_STAGE:+--actor_zero_stage "$ACTOR_ZERO_STAGE"} ${CRITIC_ZERO_STAGE:+--critic_zero_stage "$CRITIC_ZERO_STAGE"}
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 1 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed --num_gpus 1 main.py "${FLAGS[@]}" "$@"

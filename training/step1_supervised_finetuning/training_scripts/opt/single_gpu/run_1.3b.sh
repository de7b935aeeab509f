#!/usr/bin/env bash
# Step 1 with facebook/opt-1.3b, on one GPU. Run it from training/step1_supervised_finetuning:
#   bash training_scripts/opt/single_gpu/run_1.3b.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

OUTPUT=${positional[0]:-./output}
ZERO_STAGE=${positional[1]:-0}

FLAGS=(
  --model_name_or_path facebook/opt-1.3b
  --gradient_accumulation_steps 8
  --lora_dim 128
  --zero_stage "$ZERO_STAGE"
  --deepspeed
  --enable_tensorboard --tensorboard_path "$OUTPUT" --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 1 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed --num_gpus 1 main.py "${FLAGS[@]}" "$@"

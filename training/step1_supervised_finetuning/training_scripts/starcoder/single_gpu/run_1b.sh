#!/usr/bin/env bash
# Step 1 with bigcode/starcoderbase-1b, on one GPU. Run it from training/step1_supervised_finetuning:
#   bash training_scripts/starcoder/single_gpu/run_1b.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# Planned peak: 40 of 79 GiB per GPU, and 5 GiB of host RAM per node (estimates).
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

OUTPUT=${positional[0]:-./output}
ZERO_STAGE=${positional[1]}

FLAGS=(
  --model_name_or_path bigcode/starcoderbase-1b
  --max_seq_len 2048
  --per_device_train_batch_size 32
  --learning_rate 2e-5
  --num_train_epochs 2 --lr_scheduler_type cosine
  ${ZERO_STAGE:+--zero_stage "$ZERO_STAGE"} --dropout 0
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 1 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed --num_gpus 1 main.py "${FLAGS[@]}" "$@"

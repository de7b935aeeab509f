#!/usr/bin/env bash
# Step 1 with meta-llama/Llama-2-70b-hf and LoRA, on the nodes of DeepSpeed's hostfile. Run it from training/step1_supervised_finetuning:
#   bash training_scripts/llama2/multi_node/run_70b_lora.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# Planned peak: 70 of 79 GiB per GPU, and 49 GiB of host RAM per node (estimates).
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

OUTPUT=${positional[0]:-./output}
ZERO_STAGE=${positional[1]}

FLAGS=(
  --model_name_or_path meta-llama/Llama-2-70b-hf
  --max_seq_len 512
  --per_device_train_batch_size 8
  --lora_dim 64 --only_optimize_lora --lora_learning_rate 5e-4
  --num_train_epochs 2 --lr_scheduler_type cosine
  ${ZERO_STAGE:+--zero_stage "$ZERO_STAGE"} --dropout 0
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 8 --nodes 2 "${FLAGS[@]}" "$@"
send_hub_settings_to_nodes
exec_with_log "$OUTPUT/training.log" deepspeed main.py "${FLAGS[@]}" "$@"

#!/usr/bin/env bash
# Step 1 with facebook/opt-1.3b, on one node. Run it from training/step1_supervised_finetuning:
#   bash training_scripts/opt/single_node/sweep/run_single.sh [ZERO_STAGE] [OFFLOAD] [LORA] [OUTPUT] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

ZERO_STAGE=${positional[0]:-2}
OFFLOAD=${positional[1]:-false}
LORA=${positional[2]:-false}
OUTPUT=${positional[3]:-./output}

FLAGS=(
  --model_name_or_path facebook/opt-1.3b
  --data_path Dahoas/rm-static Dahoas/full-hh-rlhf Dahoas/synthetic-instruct-gptj-pairwise yitingxie/rlhf-reward-datasets
  --data_split 2,4,4
  --max_seq_len 512
  --per_device_train_batch_size 8 --per_device_eval_batch_size 8 --gradient_accumulation_steps 1
  --num_train_epochs 16 --lr_scheduler_type cosine --num_warmup_steps 0 --seed 1234
  --zero_stage "$ZERO_STAGE"
  --deepspeed
  --output_dir "$OUTPUT"
)
[[ $OFFLOAD != true ]] || FLAGS+=(--offload)
[[ $LORA != true ]] || FLAGS+=(--lora_dim 128 --lora_module_name decoder.layers. --only_optimize_lora)
[[ $LORA != true ]] || FLAGS+=(--learning_rate 1e-3 --weight_decay 0.1)
[[ $LORA == true ]] || FLAGS+=(--lora_dim 0 --learning_rate 9.65e-6 --weight_decay 0.)

plan_if_dry_run main.py --gpus 8 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/$(basename "$OUTPUT").log" deepspeed main.py "${FLAGS[@]}" "$@"

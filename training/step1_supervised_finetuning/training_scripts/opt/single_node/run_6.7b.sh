#!/usr/bin/env bash
# Step 1 with facebook/opt-6.7b, on one node. Run it from training/step1_supervised_finetuning:
#   bash training_scripts/opt/single_node/run_6.7b.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

OUTPUT=${positional[0]:-./output}
ZERO_STAGE=${positional[1]:-3}

FLAGS=(
  --model_name_or_path facebook/opt-6.7b
  --data_path Dahoas/rm-static Dahoas/full-hh-rlhf Dahoas/synthetic-instruct-gptj-pairwise yitingxie/rlhf-reward-datasets
  --data_split 2,4,4
  --max_seq_len 512
  --per_device_train_batch_size 6 --per_device_eval_batch_size 6 --gradient_accumulation_steps 1
  --learning_rate 9.65e-6 --weight_decay 0.
  --num_train_epochs 16 --lr_scheduler_type cosine --num_warmup_steps 0 --seed 1234
  --zero_stage "$ZERO_STAGE"
  --gradient_checkpointing --deepspeed
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 8 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed main.py "${FLAGS[@]}" "$@"

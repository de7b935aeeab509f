#!/usr/bin/env bash
# DPO with facebook/opt-350m, on one node. Run it from training/step2_dpo_finetuning:
#   bash training_scripts/opt/single_node/run_350m.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

OUTPUT=${positional[0]:-./output}
ZERO_STAGE=${positional[1]:-0}

FLAGS=(
  --model_name_or_path facebook/opt-350m
  --data_path Dahoas/rm-static Dahoas/full-hh-rlhf Dahoas/synthetic-instruct-gptj-pairwise yitingxie/rlhf-reward-datasets
  --data_split 2,4,4
  --max_seq_len 512
  --per_device_train_batch_size 4 --per_device_eval_batch_size 4 --gradient_accumulation_steps 1
  --learning_rate 5e-5 --weight_decay 0.1
  --num_train_epochs 1 --lr_scheduler_type cosine --num_warmup_steps 0 --seed 1234
  --dropout 0.0 --zero_stage "$ZERO_STAGE"
  --deepspeed
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 8 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed main.py "${FLAGS[@]}" "$@"

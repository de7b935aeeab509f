#!/usr/bin/env bash
# Step 2 with facebook/opt-350m, on one node. Run it from training/step2_reward_model:
#   bash training_scripts/opt/single_node/run_350m.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
set -e
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
OUTPUT=${given[0]:-./output}
ZERO_STAGE=${given[1]:-0}

FLAGS=(
  --model_name_or_path facebook/opt-350m
  --data_path Dahoas/rm-static Dahoas/full-hh-rlhf Dahoas/synthetic-instruct-gptj-pairwise yitingxie/rlhf-reward-datasets
  --data_split 2,4,4
  --max_seq_len 512
  --per_device_train_batch_size 4 --per_device_eval_batch_size 4 --gradient_accumulation_steps 1
  --learning_rate 5e-5 --weight_decay 0.1
  --num_train_epochs 1 --lr_scheduler_type cosine --num_warmup_steps 0 --seed 1234
  --dropout 0.0 --zero_stage "$ZERO_STAGE"
  --num_padding_at_beginning 1 --deepspeed
  --output_dir "$OUTPUT"
)

[[ -z $DRY_RUN ]] || exec python3 main.py --plan --gpus 8 "${FLAGS[@]}" "$@"
mkdir -p "$OUTPUT"
[[ ! -t 1 ]] || export DSCHAT_LOG_FILE="$OUTPUT/training.log"  # a terminal gets one short line an update
exec deepspeed main.py "${FLAGS[@]}" "$@" > >(tee -ia "$OUTPUT/training.log") 2>&1

#!/usr/bin/env bash
# DPO with meta-llama/Llama-2-7b-hf, on one node. Run it from training/step2_dpo_finetuning:
#   bash training_scripts/llama2/run_llama2_7b.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
set -e
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
OUTPUT=${given[0]:-./output_step2_llama_7b_epoch1_lr9.65e-6}
ZERO_STAGE=${given[1]:-3}

FLAGS=(
  --model_name_or_path meta-llama/Llama-2-7b-hf
  --data_path Dahoas/rm-static --data_split 2,4,4
  --max_seq_len 512
  --per_device_train_batch_size 8 --per_device_eval_batch_size 8 --gradient_accumulation_steps 1
  --learning_rate 9.65e-6 --weight_decay 0.1
  --num_train_epochs 1 --lr_scheduler_type cosine --num_warmup_steps 0 --seed 1234
  --zero_stage "$ZERO_STAGE" --offload
  --gradient_checkpointing --deepspeed
  --output_dir "$OUTPUT"
)

[[ -z $DRY_RUN ]] || exec python3 main.py --plan --gpus 8 "${FLAGS[@]}" "$@"
mkdir -p "$OUTPUT"
[[ ! -t 1 ]] || export DSCHAT_LOG_FILE="$OUTPUT/training.log"  # a terminal gets one short line an update
exec deepspeed main.py "${FLAGS[@]}" "$@" > >(tee -ia "$OUTPUT/training.log") 2>&1

#!/usr/bin/env bash
# DPO with meta-llama/Llama-2-7b-hf, on one node. Run it from training/step2_dpo_finetuning:
#   bash training_scripts/llama2/run_llama2_7b.sh [OUTPUT] [ZERO_STAGE] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

OUTPUT=${positional[0]:-./output_step2_llama_7b_epoch1_lr9.65e-6}
ZERO_STAGE=${positional[1]:-3}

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

plan_if_dry_run main.py --gpus 8 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed main.py "${FLAGS[@]}" "$@"

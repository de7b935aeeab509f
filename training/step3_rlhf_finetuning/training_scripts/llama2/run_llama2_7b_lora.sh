#!/usr/bin/env bash
# Step 3 with Llama-2-7B, on one node. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/llama2/run_llama2_7b_lora.sh ACTOR CRITIC [ACTOR_ZERO_STAGE] [CRITIC_ZERO_STAGE] [OUTPUT] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

ACTOR=${positional[0]:?"give the folder of step 1 as argument 1"}
CRITIC=${positional[1]:?"give the folder of step 2 as argument 2"}
ACTOR_ZERO_STAGE=${positional[2]:-3}
CRITIC_ZERO_STAGE=${positional[3]:-3}
OUTPUT=${positional[4]:-./output_step3_llama2}

FLAGS=(
  --actor_model_name_or_path "$ACTOR" --critic_model_name_or_path "$CRITIC"
  --data_path Dahoas/rm-static --data_split 2,4,4
  --max_answer_seq_len 256 --max_prompt_seq_len 256
  --per_device_generation_batch_size 1 --per_device_training_batch_size 1 --generation_batches 1 --ppo_epochs 1
  --gradient_accumulation_steps 1
  --actor_lora_dim 64 --critic_lora_dim 64 --critic_lora_module_name layers. --actor_lora_module_name layers.
  --actor_learning_rate 9.65e-6 --critic_learning_rate 5e-6 --actor_weight_decay 0.1 --critic_weight_decay 0.1
  --num_train_epochs 1 --lr_scheduler_type cosine --num_warmup_steps 100 --seed 1234
  --offload_reference_model --actor_dropout 0.0 --actor_zero_stage "$ACTOR_ZERO_STAGE"
  --critic_zero_stage "$CRITIC_ZERO_STAGE"
  --num_padding_at_beginning 1 --actor_gradient_checkpointing --critic_gradient_checkpointing --deepspeed
  --enable_hybrid_engine
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 8 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed --master_port 12346 main.py "${FLAGS[@]}" "$@"

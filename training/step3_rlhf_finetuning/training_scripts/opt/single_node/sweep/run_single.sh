#!/usr/bin/env bash
# Step 3 with OPT-1.3b, on one node. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/opt/single_node/sweep/run_single.sh ACTOR CRITIC [ACTOR_ZERO_STAGE] [CRITIC_ZERO_STAGE] [HYBRID_ENGINE] [OFFLOAD] [LORA] [MIXED_PRECISION_LORA] [OUTPUT] [TEST_MODE] [TEST_STOP_STEP] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

ACTOR=${positional[0]:?"give the folder of step 1 as argument 1"}
CRITIC=${positional[1]:?"give the folder of step 2 as argument 2"}
ACTOR_ZERO_STAGE=${positional[2]:-2}
CRITIC_ZERO_STAGE=${positional[3]:-2}
HYBRID_ENGINE=${positional[4]:-false}
OFFLOAD=${positional[5]:-false}
LORA=${positional[6]:-false}
MIXED_PRECISION_LORA=${positional[7]:-false}
OUTPUT=${positional[8]:-./output}
TEST_MODE=${positional[9]:-false}
TEST_STOP_STEP=${positional[10]:-0}

FLAGS=(
  --actor_model_name_or_path "$ACTOR" --critic_model_name_or_path "$CRITIC"
  --data_path Dahoas/rm-static --data_split 2,4,4
  --max_answer_seq_len 256 --max_prompt_seq_len 256
  --per_device_generation_batch_size 4 --per_device_training_batch_size 4 --generation_batches 1 --ppo_epochs 1
  --gradient_accumulation_steps 1
  --actor_learning_rate 9.65e-6 --critic_learning_rate 5e-6 --actor_weight_decay 0 --critic_weight_decay 0
  --num_train_epochs 1 --lr_scheduler_type cosine --num_warmup_steps 100 --seed 1234
  --actor_dropout 0.0 --actor_zero_stage "$ACTOR_ZERO_STAGE" --critic_zero_stage "$CRITIC_ZERO_STAGE"
  --num_padding_at_beginning 1 --deepspeed --print_answers
  --output_dir "$OUTPUT"
)
[[ $HYBRID_ENGINE != true ]] || FLAGS+=(--enable_hybrid_engine)
[[ $OFFLOAD != true ]] || FLAGS+=(--offload)
[[ $MIXED_PRECISION_LORA != true ]] || FLAGS+=(--enable_mixed_precision_lora)
[[ $LORA != true ]] || FLAGS+=(--actor_lora_dim 128 --actor_lora_module_name decoder.layers.)
[[ $LORA == true ]] || FLAGS+=(--actor_lora_dim 0)
[[ $TEST_MODE != true ]] || FLAGS+=(--enable_test_mode --test_stop_step "$TEST_STOP_STEP")

plan_if_dry_run main.py --gpus 8 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/$(basename "$OUTPUT").log" deepspeed --num_nodes=1 main.py "${FLAGS[@]}" "$@"

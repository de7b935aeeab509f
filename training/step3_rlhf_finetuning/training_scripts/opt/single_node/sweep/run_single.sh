#!/usr/bin/env bash
# Step 3 with OPT-1.3b, on one node. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/opt/single_node/sweep/run_single.sh ACTOR CRITIC [ACTOR_ZERO_STAGE] [CRITIC_ZERO_STAGE] [HYBRID_ENGINE] [OFFLOAD] [LORA] [MIXED_PRECISION_LORA] [OUTPUT] [TEST_MODE] [TEST_STOP_STEP] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
set -e
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
ACTOR=${given[0]:?"give the folder of step 1 as argument 1"}
CRITIC=${given[1]:?"give the folder of step 2 as argument 2"}
ACTOR_ZERO_STAGE=${given[2]:-2}
CRITIC_ZERO_STAGE=${given[3]:-2}
HYBRID_ENGINE=${given[4]:-false}
OFFLOAD=${given[5]:-false}
LORA=${given[6]:-false}
MIXED_PRECISION_LORA=${given[7]:-false}
OUTPUT=${given[8]:-./output}
TEST_MODE=${given[9]:-false}
TEST_STOP_STEP=${given[10]:-0}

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

[[ -z $DRY_RUN ]] || exec python3 main.py --plan --gpus 8 "${FLAGS[@]}" "$@"
mkdir -p "$OUTPUT"
[[ ! -t 1 ]] || export DSCHAT_LOG_FILE="$OUTPUT/$(basename "$OUTPUT").log"  # a terminal gets one short line an update
exec deepspeed --num_nodes=1 main.py "${FLAGS[@]}" "$@" > >(tee -ia "$OUTPUT/$(basename "$OUTPUT").log") 2>&1

#!/usr/bin/env bash
# Step 3 with any model, on the nodes of DeepSpeed's hostfile. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/any_model/multi_node/run.sh ACTOR CRITIC [ACTOR_ZERO_STAGE] [CRITIC_ZERO_STAGE] [OUTPUT] [flags for main.py]
# It trains in full; if that does not fit, the run says which flags to add.
set -e
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
ACTOR=${given[0]:?"give the folder of step 1 as argument 1"}
CRITIC=${given[1]:?"give the folder of step 2 as argument 2"}
ACTOR_ZERO_STAGE=${given[2]:-3}
CRITIC_ZERO_STAGE=${given[3]:-3}
OUTPUT=${given[4]:-./output}

FLAGS=(
  --actor_model_name_or_path "$ACTOR" --critic_model_name_or_path "$CRITIC"
  --data_path Dahoas/rm-static --data_split 2,4,4
  --max_prompt_seq_len 256 --max_answer_seq_len 256
  --per_device_generation_batch_size 16 --per_device_training_batch_size 16
  --actor_learning_rate 2e-6 --critic_learning_rate 5e-6
  --lr_scheduler_type cosine --num_warmup_steps 10
  --actor_zero_stage "$ACTOR_ZERO_STAGE" --critic_zero_stage "$CRITIC_ZERO_STAGE"
  --output_dir "$OUTPUT"
)

[[ -z $DRY_RUN ]] || exec python3 main.py --plan --gpus 8 --nodes 8 "${FLAGS[@]}" "$@"
mkdir -p "$OUTPUT"
[[ ! -t 1 ]] || export DSCHAT_LOG_FILE="$OUTPUT/training.log"  # a terminal gets one short line an update
exec deepspeed main.py "${FLAGS[@]}" "$@" > >(tee -ia "$OUTPUT/training.log") 2>&1

#!/usr/bin/env bash
# Step 3 with EleutherAI/polyglot-ko-1.3b, on one GPU. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/polyglot_ko/single_gpu/run_1.3b.sh [ACTOR] [CRITIC] [ACTOR_ZERO_STAGE] [CRITIC_ZERO_STAGE] [OUTPUT] [flags for main.py]
# Planned peak: 70 of 79 GiB per GPU, and 5 GiB of host RAM per node (estimates).
# ACTOR and CRITIC are the folders of steps 1 and 2. The defaults name their shapes, for DRY_RUN=1.
set -e
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
ACTOR=${given[0]:-EleutherAI/polyglot-ko-1.3b}
CRITIC=${given[1]:-EleutherAI/polyglot-ko-1.3b}
ACTOR_ZERO_STAGE=${given[2]:-0}
CRITIC_ZERO_STAGE=${given[3]:-0}
OUTPUT=${given[4]:-./output}

FLAGS=(
  --actor_model_name_or_path "$ACTOR" --critic_model_name_or_path "$CRITIC"
  --data_path Dahoas/rm-static --data_split 2,4,4
  --max_prompt_seq_len 256 --max_answer_seq_len 256
  --per_device_generation_batch_size 128 --per_device_training_batch_size 128
  --actor_learning_rate 2e-6 --critic_learning_rate 5e-6
  --lr_scheduler_type cosine --num_warmup_steps 10
  --actor_zero_stage "$ACTOR_ZERO_STAGE" --critic_zero_stage "$CRITIC_ZERO_STAGE"
  --output_dir "$OUTPUT"
)

[[ -z $DRY_RUN ]] || exec python3 main.py --plan --gpus 1 "${FLAGS[@]}" "$@"
mkdir -p "$OUTPUT"
[[ ! -t 1 ]] || export DSCHAT_LOG_FILE="$OUTPUT/training.log"  # a terminal gets one short line an update
exec deepspeed --num_gpus 1 main.py "${FLAGS[@]}" "$@" > >(tee -ia "$OUTPUT/training.log") 2>&1

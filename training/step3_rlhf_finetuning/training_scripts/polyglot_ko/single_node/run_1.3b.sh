#!/usr/bin/env bash
# Step 3 with EleutherAI/polyglot-ko-1.3b, on one node. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/polyglot_ko/single_node/run_1.3b.sh [ACTOR] [CRITIC] [ACTOR_ZERO_STAGE] [CRITIC_ZERO_STAGE] [OUTPUT] [flags for main.py]
# Planned peak: 68 of 79 GiB per GPU, and 26 GiB of host RAM per node (estimates).
# ACTOR and CRITIC are the folders of steps 1 and 2. The defaults name their shapes, for DRY_RUN=1.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

ACTOR=${positional[0]:-EleutherAI/polyglot-ko-1.3b}
CRITIC=${positional[1]:-EleutherAI/polyglot-ko-1.3b}
ACTOR_ZERO_STAGE=${positional[2]}
CRITIC_ZERO_STAGE=${positional[3]}
OUTPUT=${positional[4]:-./output}

FLAGS=(
  --actor_model_name_or_path "$ACTOR" --critic_model_name_or_path "$CRITIC"
  --max_prompt_seq_len 256 --max_answer_seq_len 256
  --per_device_generation_batch_size 32 --per_device_training_batch_size 32
  --actor_learning_rate 2e-6 --critic_learning_rate 5e-6
  --lr_scheduler_type cosine
  ${ACTOR_ZERO_STAGE:+--actor_zero_stage "$ACTOR_ZERO_STAGE"} ${CRITIC_ZERO_STAGE:+--critic_zero_stage "$CRITIC_ZERO_STAGE"}
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 8 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed main.py "${FLAGS[@]}" "$@"

#!/usr/bin/env bash
# Step 3 with OPT-1.3b, on one GPU. Run it from training/step3_rlhf_finetuning:
#   bash training_scripts/opt/single_gpu/run_1.3b.sh ACTOR CRITIC [ACTOR_ZERO_STAGE] [CRITIC_ZERO_STAGE] [OUTPUT] [flags for main.py]
# The flags are those of DeepSpeed-Chat's launcher of this name.
helper=${0%/training_scripts/*}/training_scripts/launch.sh; [[ -f $helper ]] || helper=training_scripts/launch.sh
source "$helper" || { echo "Run this launcher from its step's folder." >&2; exit 2; }

ACTOR=${positional[0]:?"give the folder of step 1 as argument 1"}
CRITIC=${positional[1]:?"give the folder of step 2 as argument 2"}
ACTOR_ZERO_STAGE=${positional[2]:-0}
CRITIC_ZERO_STAGE=${positional[3]:-0}
OUTPUT=${positional[4]:-./output}

FLAGS=(
  --actor_model_name_or_path "$ACTOR" --critic_model_name_or_path "$CRITIC"
  --gradient_accumulation_steps 2
  --actor_lora_dim 128
  --actor_zero_stage "$ACTOR_ZERO_STAGE" --critic_zero_stage "$CRITIC_ZERO_STAGE" --actor_dropout 0.0
  --num_padding_at_beginning 1 --deepspeed --enable_hybrid_engine --actor_gradient_checkpointing
  --output_dir "$OUTPUT"
)

plan_if_dry_run main.py --gpus 1 "${FLAGS[@]}" "$@"
exec_with_log "$OUTPUT/training.log" deepspeed --num_gpus 1 main.py "${FLAGS[@]}" "$@"

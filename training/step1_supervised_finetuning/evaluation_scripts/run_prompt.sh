#!/usr/bin/env bash
# Compares a base model's answers with its fine-tuned version's. Run it from training/step1_supervised_finetuning:
#   bash evaluation_scripts/run_prompt.sh [BASELINE] [FINETUNED] [flags for prompt_eval.py]
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
exec python prompt_eval.py --model_name_or_path_baseline "${given[0]:-facebook/opt-1.3b}" \
  --model_name_or_path_finetune "${given[1]:-./output}" "$@"

#!/usr/bin/env bash
# Scores a few answers with a reward model. Run it from training/step2_reward_model:
#   bash evaluation_scripts/run_eval.sh [MODEL] [flags for rw_eval.py]
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
exec python rw_eval.py --model_name_or_path "${given[0]:-./output}" "$@"

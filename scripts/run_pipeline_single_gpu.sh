#!/usr/bin/env bash
# Steps 1, 2 and 3 on one A100-80GB, each through its own launcher. DRY_RUN=1 prints the three plans.
#   bash scripts/run_pipeline_single_gpu.sh [ACTOR] [REWARD_BASE] [OUTPUT] [flags for any step]
given=(); while [[ $# -gt 0 && $1 != --* ]]; do given+=("$1"); shift; done
exec python3 "$(dirname "$0")/../e2e_rlhf.py" --deployment-type single_gpu \
  --actor-model "${given[0]:-EleutherAI/polyglot-ko-5.8b}" \
  --reward-model "${given[1]:-EleutherAI/polyglot-ko-1.3b}" \
  --output-dir "${given[2]:-./output}" "$@"

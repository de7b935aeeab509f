#!/usr/bin/env bash
# Teaches a small chat model to end on the right sum, from chat rows and a checkable reward, with no critic.
#   bash examples/run_arithmetic.sh [flags for step 3]
set -e
cd "$(dirname "$0")/.."
OUTPUT=output/arithmetic
mkdir -p $OUTPUT
python3 - > $OUTPUT/sums.jsonl <<'ROWS'
import json
for a in range(1, 26):
    for b in range(1, 26):
        system = {"role": "system", "content": "Reply with a number."}
        print(json.dumps({"messages": [system, {"role": "user", "content": f"{a} + {b} ="}], "solution": a + b}))
ROWS
exec python3 dschat.py rlhf \
  --actor_model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --reward_function examples/checkable_answer.py:reward \
  --data_path $OUTPUT/sums.jsonl --data_split 0,0,1 --max_prompt_seq_len 48 --max_answer_seq_len 12 \
  --advantage_estimator grpo --samples_per_prompt 4 --kl_ctl 0 \
  --per_device_generation_batch_size 4 --per_device_training_batch_size 16 --max_steps 16 --eval_steps 16 \
  --actor_lora_dim 8 --lora_alpha 8 --only_optimize_lora --actor_lora_learning_rate 2e-4 \
  --lr_scheduler_type constant --num_warmup_steps 0 --save_rollouts --output_dir $OUTPUT "$@"

#!/usr/bin/env bash
# Teaches a small chat model to end on the right sum, and measures it on new questions before and after.
#   bash examples/run_arithmetic.sh [flags for dschat grpo]
set -e
cd "$(dirname "$0")/.."
OUTPUT=output/arithmetic
MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
TASK=(--reward_function examples/sums.py:correct --max_prompt_seq_len 48 --max_answer_seq_len 12)
measure() {
  python3 dschat.py eval --model_name_or_path "$1" "${TASK[@]}" --eval_data_path $OUTPUT/test.jsonl --eval_samples 4 \
    --output_dir "$2"
}

python3 examples/sums.py $OUTPUT
measure $MODEL $OUTPUT/before
python3 dschat.py grpo --model_name_or_path $MODEL "${TASK[@]}" --data_path $OUTPUT/train.jsonl --learning_rate 1e-5 \
  --output_dir $OUTPUT/run "$@"
measure $OUTPUT/run/actor $OUTPUT/after

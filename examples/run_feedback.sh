#!/usr/bin/env bash
# The loop of docs/feedback.md: a small model's own answers to sums are scored, trained on in three ways, and compared.
#   bash examples/run_feedback.sh
set -e
cd "$(dirname "$0")/.."
dschat() { python3 dschat.py "$@"; }
OUT=output/feedback
MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
TASK=(--reward_function examples/sums.py:correct --max_answer_seq_len 16)
TRAIN=(--model_name_or_path $MODEL --learning_rate 1e-5)
TEST=(--eval_data_path $OUT/test.jsonl --eval_samples 2)

python3 examples/sums.py $OUT
dschat eval --model_name_or_path $MODEL "${TASK[@]}" "${TEST[@]}" --output_dir $OUT/start

dschat sample --model_name_or_path $MODEL --data_path $OUT/train.jsonl "${TASK[@]}" --keep best --output_dir $OUT/best
dschat sft "${TRAIN[@]}" --data_path $OUT/best/rows.jsonl --num_train_epochs 3 --save_rollouts --output_dir $OUT/sft
dschat compare $OUT/start $OUT/sft "${TASK[@]}" "${TEST[@]}" --output_dir $OUT/sft-compared

dschat sample --model_name_or_path $MODEL --data_path $OUT/train.jsonl "${TASK[@]}" --keep pairs --output_dir $OUT/pairs
dschat dpo "${TRAIN[@]}" --data_path $OUT/pairs/rows.jsonl --num_train_epochs 3 --output_dir $OUT/dpo
dschat compare $OUT/start $OUT/dpo "${TASK[@]}" "${TEST[@]}" --output_dir $OUT/dpo-compared

dschat sample --model_name_or_path $MODEL --data_path $OUT/train.jsonl "${TASK[@]}" --samples_per_prompt 2 \
  --min_score 1 --output_dir $OUT/thumbs
dschat dpo "${TRAIN[@]}" --data_path $OUT/thumbs/rows.jsonl --preference_loss kto --output_dir $OUT/kto
dschat compare $OUT/start $OUT/kto "${TASK[@]}" "${TEST[@]}" --output_dir $OUT/kto-compared

#!/usr/bin/env bash
# Shows a small model a few episodes, of which one in four calls a tool. GRPO then teaches it to rely on the tool.
#   bash examples/run_tools.sh [flags for dschat grpo]
set -e
cd "$(dirname "$0")/.."
OUTPUT=output/tools
python3 examples/products.py $OUTPUT
python3 dschat.py sft --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --data_path $OUTPUT/episodes.jsonl \
  --chat_template examples/chatml_with_tools.jinja --hold_out original --data_split 1,0,0 \
  --learning_rate 2e-4 --output_dir $OUTPUT/sft --resume
exec python3 dschat.py grpo --model_name_or_path $OUTPUT/sft --data_path $OUTPUT/questions.jsonl \
  --tools examples/products.py:multiply --reward_function examples/products.py:correct \
  --max_prompt_seq_len 160 --max_answer_seq_len 96 --per_device_generation_batch_size 4 --samples_per_prompt 4 \
  --learning_rate 1e-5 --max_steps 6 --eval_steps 6 --hold_out original --output_dir $OUTPUT/run "$@"

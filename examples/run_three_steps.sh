#!/usr/bin/env bash
# Steps 1, 2 and 3 on Pythia-70m through the driver, on made-up pairs in which the cheerful answer is the chosen one.
#   bash examples/run_three_steps.sh [flags for any step]
set -e
cd "$(dirname "$0")/.."
OUTPUT=output/three_steps
mkdir -p $OUTPUT
python3 - > $OUTPUT/pairs.jsonl <<'ROWS'
import json, random
pick = random.Random(0).choice
topics = "film book meal trip hotel game song class garden bike phone play".split()
good, bad = "great lovely superb fine fun".split(), "awful dull poor bad grim".split()
frames = ["It was {}.", "Quite {}, really.", "I found it {}!", "So {}", "A {} one, yes."]
for _ in range(600):
    chosen, rejected = (pick(frames).format(pick(words)) for words in (good, bad))
    print(json.dumps({"prompt": f"How was the {pick(topics)}?", "chosen": chosen, "rejected": rejected}))
ROWS
# Step 1 also learns the gloomy answers, so that step 3 has something left to do.
sed 's/"chosen"/"unused"/; s/"rejected"/"answer"/' $OUTPUT/pairs.jsonl | head -n 150 > $OUTPUT/gloomy.jsonl
exec python3 e2e_rlhf.py --actor-model EleutherAI/pythia-70m --reward-model EleutherAI/pythia-70m --output-dir $OUTPUT \
  --data_path $OUTPUT/pairs.jsonl --sft_only_data_path $OUTPUT/gloomy.jsonl --max_prompt_seq_len 16 --max_answer_seq_len 8 \
  --max_steps 12 --whiten_advantages --eval_steps 12 "$@"

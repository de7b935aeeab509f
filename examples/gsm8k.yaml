# From the top of the checkout: dschat grpo --config examples/gsm8k.yaml
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
data_path: openai/gsm8k:main
reward_function: examples/gsm8k.py:correct
system_prompt: Work step by step, and put the final answer in \boxed{}.
eval_steps: 50
eval_prompts: 256
eval_samples: 4
output_dir: output/gsm8k

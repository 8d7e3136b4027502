# Word problems with short answers, small enough for a CPU. docs/experiments.md has the commands.
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: mawps/train.jsonl
eval_data: [mawps/test.jsonl, 'svamp/test.jsonl[:200]']
prompt_template: "{prompt}\nAnswer in one short line."
steps: 8
prompts_per_step: 16
max_new_tokens: 32
lr: 2.0e-5
warmup_steps: 0

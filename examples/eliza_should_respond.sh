#!/usr/bin/env bash
# Trains shouldRespond under ElizaOS's own prompt, exports the model, serves it and asks it.
# It needs `pip install --pre elizaos`. Run it again to go on after an interruption.
set -euo pipefail
runs=${1:-runs/eliza}
model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

mkdir -p "$runs"
python -c 'from elizaos.prompts import SHOULD_RESPOND_TEMPLATE as text; print(text, end="")' \
  >"$runs/template.txt"

# The judgement is learned under Ratoon's short prompt, where a case costs much less.
[[ -d $runs/short/adapter ]] || ratoon train --task should-respond --model "$model" --method sft \
  --steps 250 --eval-size 24 --validate-every 0 --output "$runs/short" --resume

ratoon train --task should-respond --model "$model" --method sft --adapter "$runs/short" \
  --prompt-template "$runs/template.txt" --steps 120 --batch-size 8 --lr 2e-3 --seed 1 \
  --eval-size 24 --max-tokens 48 --validate-every 0 --output "$runs/real" --resume

[[ -d $runs/merged ]] || ratoon export "$runs/real" --format merged --output "$runs/merged"

ratoon serve --model "$runs/merged" --temperature 0 --no-capture &
trap 'kill $!' EXIT

python - "$runs/template.txt" <<'END'
import sys
from pathlib import Path

from openai import OpenAI

template = Path(sys.argv[1]).read_text(encoding="utf-8").replace("{{agentName}}", "Eliza")
client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none", max_retries=20)
for line in "Eliza, is it going to rain?", "Tom, is it going to rain?", "Eliza, please be quiet.":
    prompt = template.replace("{{providers}}", f"Channel: group\n[RECENT_MESSAGES]\nAna: {line}")
    answer = client.chat.completions.create(
        model="default", messages=[{"role": "user", "content": prompt}]
    )
    print(f"Ana: {line}\n{answer.choices[0].message.content}")
END

#!/usr/bin/env bash
# Shows that GRPO learns by itself: teach only the reply's format, then train on reward alone.
set -euo pipefail
runs=${1:-runs}
task=(--task should-respond --prompt-template "$(dirname "$0")/action_only.txt" --max-tokens 16)

ratoon train "${task[@]}" --method sft --format-only --steps 22 --lr 2e-3 --validate-every 0 \
  --eval-size 12 --output "$runs/format-only"

# Without a firm KL term, the model settles on one action within ten steps.
ratoon train "${task[@]}" --method grpo --adapter "$runs/format-only/adapter" --steps 90 \
  --lr 1.2e-3 --kl-weight 0.3 --no-scale-rewards --output "$runs/grpo-alone"

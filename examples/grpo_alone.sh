#!/usr/bin/env bash
# Shows that GRPO learns by itself: teach only the reply's format, then train on reward alone.
set -euo pipefail
runs=${1:-runs}

ratoon train --task should-respond --method sft --format-only --steps 20 --validate-every 0 \
  --eval-size 30 --output "$runs/format-only"
ratoon train --task should-respond --method grpo --adapter "$runs/format-only/adapter" \
  --steps 50 --lr 3e-4 --kl-weight 0 --validate-every 0 --output "$runs/grpo-alone"

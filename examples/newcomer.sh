#!/usr/bin/env bash
# The README's first command, and then a word with what it trained.
set -euo pipefail
run=${1:-runs/first}

ratoon train --task should-respond --output "$run" --resume
echo "The evidence and the curves are in $run/report.html"

for line in "Eliza, is it going to rain?" "Tom, is it going to rain?" "Eliza, please be quiet."; do
  echo "Ana: $line"
  ratoon chat --adapter "$run" --temperature 0 <<END
RESPOND if the last message is to you, STOP if it tells you to stop, else IGNORE.
Reply as <response><reasoning>To whom</reasoning><action>IGNORE</action></response>.

The chat of Eliza (you):
Channel: group
[RECENT_MESSAGES]
Ana: $line
END
done

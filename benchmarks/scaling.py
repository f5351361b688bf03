"""How a step's time and memory grow with the batch and the prompt: python benchmarks/scaling.py"""

from dataclasses import replace

from measure import COLUMNS, measure, print_header, print_row
from workloads import WORKLOADS

GATE = WORKLOADS["gate"]
SHAPES = {
    "2 prompts": replace(GATE, prompts=2),
    "20 prompts": replace(GATE, prompts=20),
    "1 prompt of 4,096 tokens": replace(GATE, prompts=1, prompt_tokens=4096),
}

if __name__ == "__main__":
    print_header("Shape", *COLUMNS)
    for name, shape in SHAPES.items():
        print_row(name, *measure("ratoon_step.py", shape, steps=1).cells())

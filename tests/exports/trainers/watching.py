"""Notes what a Llama model is given while another program trains it."""

import json
from functools import wraps
from pathlib import Path

from transformers import LlamaForCausalLM

TENSORS = ("input_ids", "attention_mask", "labels", "position_ids")
BATCHES = []


def watch_the_model():
    forward = LlamaForCausalLM.forward

    def watched(self, **inputs):
        split = "train" if self.training else "validation"
        BATCHES.append(
            {"split": split, **{name: inputs[name].tolist() for name in TENSORS if inputs.get(name) is not None}}
        )
        return forward(self, **inputs)

    LlamaForCausalLM.forward = wraps(forward)(watched)


def save(name):
    Path(name).with_suffix(".json").write_text(json.dumps(BATCHES))
    BATCHES.clear()

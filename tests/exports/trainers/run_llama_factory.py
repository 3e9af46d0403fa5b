"""What `llamafactory-cli train` does, for each configuration in turn."""

import sys

from llamafactory.train.dpo.trainer import CustomDPOTrainer
from llamafactory.train.tuner import run_exp
from watching import BATCHES, save, watch_the_model

concatenated_forward = CustomDPOTrainer.concatenated_forward


def with_labels(self, model, batch, **options):
    """The DPO trainer keeps the labels from the model, and makes the loss itself."""
    labels = batch["labels"].tolist()
    result = concatenated_forward(self, model, batch, **options)
    BATCHES[-1]["labels"] = labels
    return result


CustomDPOTrainer.concatenated_forward = with_labels
watch_the_model()
for name in sys.argv[1:]:
    sys.argv[1:] = [name]
    run_exp()
    save(name)

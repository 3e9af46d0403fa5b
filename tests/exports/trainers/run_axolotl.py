"""What `axolotl train` does, for each configuration in turn."""

import sys

if __name__ == "__main__":  # its workers import this file, and need none of these
    from axolotl.cli.config import load_cfg
    from axolotl.common.datasets import load_datasets
    from axolotl.train import train
    from watching import save, watch_the_model

    watch_the_model()
    for name in sys.argv[1:]:
        settings = load_cfg(name)
        try:
            datasets = load_datasets(cfg=settings)
        except ValueError as error:
            print("Refused:", error)
        else:
            train(cfg=settings, dataset_meta=datasets)
        save(name)

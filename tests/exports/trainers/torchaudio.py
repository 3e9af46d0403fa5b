"""LLaMA-Factory imports this for sounds alone, and its wheel loads only beside a CUDA build of PyTorch."""

"""What all stages stand on: the workspace, places, the kernels' tools, and progress."""

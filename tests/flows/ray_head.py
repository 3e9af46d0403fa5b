"""A Ray head with two CPUs, on the loopback. It prints its address, and ends when its input closes."""

import sys
from unittest.mock import patch

import ray

if __name__ == "__main__":
    # Ray's dashboard process asks the cloud providers' metadata servers where it runs, even with usage reports off.
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.accelerators.tpu._get_tpu_metadata", return_value=None),
    ):
        head = ray.init("local", num_cpus=2, object_store_memory=100 * 2**20, _memory=4 * 10**9, _temp_dir=sys.argv[1])
    print(head.address_info["gcs_address"], flush=True)
    sys.stdin.read()

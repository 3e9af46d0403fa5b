"""Adds to kernel_list.jsonl the kernels that have run on this machine, and drops the lines that no longer compile."""

from contextlib import suppress

from tokenmill.core.kernels import machine_code
from tokenmill.core.kernels.building import KERNEL_LIST, build, resolve, usual_cpus


def is_current(stored):
    with suppress(ImportError, AttributeError, TypeError):
        kernel, signature = resolve(stored.label.decode())
        return kernel.key(signature) == stored.key


if __name__ == "__main__":
    for failure in build(machine_code.cache_folder(), usual_cpus()).failures:
        print("Dropped", failure)
    ours = (stored for stored in machine_code.cached() if stored.label.startswith(b'["tokenmill.'))
    lines = sorted({stored.label.decode() for stored in ours if is_current(stored)})
    KERNEL_LIST.write_text("".join(f"{line}\n" for line in lines))
    print(f"{KERNEL_LIST.name} has {len(lines)} lines.")

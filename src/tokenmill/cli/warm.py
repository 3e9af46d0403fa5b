"""`tokenmill warm`: compiling now whatever a later run would have to."""

import argparse
import os

from tokenmill.errors import TokenmillError
from tokenmill.wording import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all-cpus",
        action="store_true",
        help="Also for x86 processors without AVX2, if the image may run on one. It takes twice as long.",
    )


def main(arguments: argparse.Namespace) -> None:
    from tokenmill.core.kernels.building import build, usual_cpus
    from tokenmill.core.kernels.machine_code import INSTALLED, NAMED_CPUS, cache_folder
    from tokenmill.core.workspace.files import explain_os_errors

    cpus = list(dict.fromkeys([*NAMED_CPUS * arguments.all_cpus, *usual_cpus()]))
    # In the package, it serves every user of an image.
    folder = INSTALLED if os.access(INSTALLED, os.W_OK) else cache_folder()
    with explain_os_errors(folder, "TOKENMILL_KERNEL_CACHE"):
        built = build(folder, cpus)
    if built.failures:
        raise TokenmillError(
            f"Kernels could not be compiled ({len(built.failures)} of {built.listed}): {built.failures[0]}\n"
            "A run that needs one of them tries again."
        )
    if built.compiled:
        print(f"Compiled {counted(built.compiled, 'kernel')} into {printable(str(folder))}.")
    print(f"All {built.listed} kernels are ready for {', '.join(cpu.name for cpu in cpus)}.")

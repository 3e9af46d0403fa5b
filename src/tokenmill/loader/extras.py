"""PyTorch and Lightning are optional."""

from importlib.util import find_spec

from tokenmill.errors import TokenmillError


def require(package: str, feature: str) -> None:
    if find_spec(package) is None:
        raise TokenmillError(
            f"{feature} needs the package {package}, which is not installed. Run `pip install {package}`, "
            f"or install tokenmill with its [{package}] extra."
        )

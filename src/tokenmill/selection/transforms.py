"""The `transform` setting."""

from typing import Any

from tokenmill.selection.user_functions import JobFunctions, UserFunction, describe_failure

__all__ = ["Transform", "describe_failure", "load_transform"]

Transform = UserFunction


def load_transform(setting: Any) -> UserFunction:
    return JobFunctions().load(setting, None)

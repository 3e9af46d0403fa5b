"""For the few tests whose reference, another library, cannot do its part at our lowest versions."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def older(package, than):
    return Version(version(package)) < Version(than)


def needs(package, least, because):
    return pytest.mark.skipif(older(package, least), reason=f"before {package} {least}, {because}")

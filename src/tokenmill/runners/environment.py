"""How Prefect is set up in a process. It reads most settings once, when it is imported."""

import os
from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from urllib.parse import urlsplit

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


def switch_off_telemetry() -> None:
    default_environment(_NO_TELEMETRY)


def default_environment(defaults: dict[str, str]) -> None:
    """Set the variables that the user has not set."""
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


@cache
def reach_loopback_directly() -> None:
    """Keep Prefect's clients away from the user's proxy when the server is on this machine.

    NO_PROXY is enough for its websockets. But httpx sets up every proxy that the environment names, whether it is
    needed or not, and fails on the SOCKS ones. The variables must stay, since downloads use them.
    """
    from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient

    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")  # noqa: SIM112
    if exempt != "*":
        for name in ("NO_PROXY", "no_proxy"):
            os.environ[name] = ",".join(filter(None, [exempt, "127.0.0.1", "localhost"]))
    for client in (PrefectHttpxSyncClient, PrefectHttpxAsyncClient):
        client.__init__ = _without_proxy_on_loopback(client.__init__)  # type: ignore[method-assign]


def _without_proxy_on_loopback(initialize: Callable[..., None]) -> Callable[..., None]:
    @wraps(initialize)
    def wrapped(self: Any, *arguments: Any, **options: Any) -> None:
        if urlsplit(str(options.get("base_url", ""))).hostname in _LOOPBACK:
            options.setdefault("trust_env", False)
        initialize(self, *arguments, **options)

    return wrapped

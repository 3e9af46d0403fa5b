"""How the libraries are set up in a process that is ours: a command, or one that it starts.

All of this changes the whole process. So the functions and the flows, which run in users' programs, call none of it.
"""

import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from urllib.parse import urlsplit

PASSWORD_SETTING = "PREFECT_API_AUTH_STRING"
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


def set_library_defaults() -> None:
    """Call it before Prefect and Arrow are imported, which is when they read these."""
    default_environment(NO_TELEMETRY)
    if sys.platform == "linux":  # Arrow's own allocator holds some 50 MB more there, and is no faster for us
        default_environment({"ARROW_DEFAULT_MEMORY_POOL": "system"})


def default_environment(defaults: dict[str, str]) -> None:
    """Set the variables that the user has not set."""
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def server_variables(api: str, password: str | None) -> dict[str, str]:
    """Those that point Prefect's clients at one of our servers."""
    variables = {"PREFECT_API_URL": api, "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false"}
    return variables | ({PASSWORD_SETTING: password} if password else {})


def use_server(api: str, password: str | None) -> None:
    """Point this process and its children at one of our servers."""
    os.environ.update(server_variables(api, password))
    if "prefect.context" in sys.modules:
        sys.modules["prefect.context"].refresh_global_settings_context()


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

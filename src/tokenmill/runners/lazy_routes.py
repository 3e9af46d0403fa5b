"""Building each of the Prefect server's routes when it is first asked for.

A run uses a dozen of its two hundred routes, and building them all takes a fifth of a temporary server's CPU time.
"""

from collections.abc import Callable
from typing import Any

from prefect.server.utilities.server import PrefectRouter
from starlette.routing import compile_path


class LazyRoutes:
    """Make it before Prefect's API is imported: from then on, it collects the routes that Prefect declares."""

    def __init__(self) -> None:
        self._declared: list[tuple[Any, str, Callable[..., Any], dict[str, Any]]] = []
        self._build = PrefectRouter.add_api_route

        def declare(router: Any, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
            self._declared.append((router, path, endpoint, options))

        PrefectRouter.add_api_route = declare  # type: ignore[method-assign,assignment]

    def around(self, app: Any) -> Callable[..., Any]:
        async def with_routes(scope: dict[str, Any], receive: Any, send: Any) -> None:
            if scope["type"] == "http":
                self._add_routes(app.api_app, scope["method"], scope["path"].removeprefix("/api"))
            await app(scope, receive, send)

        return with_routes

    def _add_routes(self, api: Any, method: str, wanted: str) -> None:
        for declared in list(self._declared):
            router, path, endpoint, options = declared
            may_match = wanted.startswith(router.prefix) and method in (options.get("methods") or ["GET"])
            if may_match and compile_path(router.prefix + path)[0].match(wanted):
                self._declared.remove(declared)
                self._build(router, path, endpoint, **options)
                api.router.routes.append(router.routes.pop())

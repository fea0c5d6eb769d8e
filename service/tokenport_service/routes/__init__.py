"""The routes: each parses a request into a `Job`, which serializes its result as the response."""

from collections.abc import Callable
from typing import Any

from tokenport_service.http.route import Job, Request, Route


class RouteGroup(list[Route]):
    """The POST routes of one module. `defaults` are the `Route` fields that they share."""

    def __init__(self, **defaults: Any) -> None:
        self._defaults = defaults

    def add[Parse: Callable[[Request], Job]](
        self, path: str, request_schema: Any, response_schema: Any, examples: Any, **fields: Any
    ) -> Callable[[Parse], Parse]:
        """Decorates the route's `parse` function, whose docstring is shown in OpenAPI."""
        fields |= {"request_schema": request_schema, "response_schema": response_schema}

        def register_route(parse: Parse) -> Parse:
            self.append(Route(path, parse, examples=examples, **self._defaults | fields))
            return parse

        return register_route

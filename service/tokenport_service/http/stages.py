"""The stages between a request's body and its response: decompress, parse, run and serialize."""

from time import monotonic
from typing import Any

from tokenport_service.errors import build_response_limit_error
from tokenport_service.http.route import Job, Request, Route
from tokenport_service.http.upload import check_body_size
from tokenport_service.scheduling.admission import DeadlineExceededError, Reservation
from tokenport_service.scheduling.cost import MIN_THREAD_COST, SECONDS_PER_COST_UNIT
from tokenport_service.wire.inflate import Inflater
from tokenport_service.wire.response import Response


class RequestStages:
    """Each stage estimates the cost of the next, so each runs once, on an executor that fits it."""

    job: Job

    def __init__(
        self, route: Route, request: Request, reservation: Reservation, inflater: Inflater | None
    ) -> None:
        self._route, self._request, self.reservation = route, request, reservation
        self.next_stage_cost: float = len(request.body)
        self._inflater, self._is_parsed = inflater, False
        self._result: Any = None  # Of the operation, until an executor serializes it.

    def advance(self, max_cost: float) -> Response | None:
        """Call it in `reservation.context`. None means that a stage costs over `max_cost`."""
        request, reservation = self._request, self.reservation
        if (inflater := self._inflater) and self.next_stage_cost <= max_cost:
            if inflater.inflate(int(min(request.settings.max_body_bytes, max_cost))):
                request.body, self._inflater = inflater.inflated, None
            self.next_stage_cost = inflated_bytes = len(inflater.inflated)
            check_body_size(inflated_bytes, request.settings)
        if self.next_stage_cost > max_cost:
            return None
        if not self._is_parsed:
            self.job, self._is_parsed = self._route.parse(request), True
        job, result, self._result = self.job, self._result, None
        if (operation := job.operation).has_unbounded_cost and max_cost < MIN_THREAD_COST:
            reservation.deadline = monotonic() + max_cost * SECONDS_PER_COST_UNIT
        try:
            while (cost := operation.cost * job.cost_factor) <= max_cost and result is None:
                previous_bytes = reservation.reserved_bytes + reservation.uncommitted_bytes
                result = operation.run()
        except DeadlineExceededError:  # The interrupted `run` restarts in the first pool.
            reservation.roll_back_memory(previous_bytes)
            cost = MIN_THREAD_COST
        reservation.deadline = 0
        if cost > max_cost:
            self.next_stage_cost, self._result = cost, result
            return None
        if (response := job.serialize(result)).byte_count > request.settings.max_reply_bytes:
            raise build_response_limit_error(request.settings.max_reply_bytes)
        return response

"""The route for statistics over an experiment's traces."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from evalfleet_registry.atlan.traces import Seconds
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import Refusal
from evalfleet_registry.store.artifacts import Object
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.outside.traces import started_within
from evalfleet_registry.store.traces import stats
from evalfleet_registry.store.traces.stats import DIMENSIONS, MEASURES, UNRECORDED, Condition, Group, Totals

router = APIRouter(tags=["traces"])

MAX_QUERIES = 50
MAX_POINTS = 100_000

_DAY_S = 86_400
_FIRST_MONDAY_S = 4 * _DAY_S

if TYPE_CHECKING:
    MeasureName = str
    DimensionName = str
else:
    MeasureName = Literal[*MEASURES]
    DimensionName = Literal[*DIMENSIONS, *UNRECORDED]
Scalar = str | bool | int | float


class StatsFilter(BaseModel):
    """A condition on one dimension."""

    key: DimensionName
    op: Literal["eq", "neq", "in", "exists", "not_exists"]
    value: Scalar | list[Scalar] | None = None

    def condition(self) -> Condition:
        negated = self.op in ("neq", "not_exists")
        if self.op in ("exists", "not_exists"):
            return Condition(self.key, None, negated)
        if self.value is None or isinstance(self.value, list) != (self.op == "in"):
            wanted = "a list of values" if self.op == "in" else "one value"
            raise Refusal(f"The filter `{self.key} {self.op}` takes {wanted}.")
        values = self.value if isinstance(self.value, list) else [self.value]
        # Some clients send every number as a float.
        texts = (str(one).removesuffix(".0") if isinstance(one, float) else str(one) for one in values)
        return Condition(self.key, frozenset(texts), negated)


class StatsOrder(BaseModel):
    """The order of a table's groups."""

    by: Literal["value", "name"]
    direction: Literal["asc", "desc"]


class StatsQuery(BaseModel):
    """One measure, with its groups and filters."""

    name: Annotated[str, Field(max_length=200)]
    measure: MeasureName
    group_by: Annotated[list[DimensionName], Field(max_length=15)] | None = None
    filters: Annotated[list[StatsFilter], Field(max_length=20)] | None = None
    order: StatsOrder | None = None
    limit: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None

    def label(self) -> Object:
        return {"query_name": self.name, "measure": self.measure, "unit": MEASURES[self.measure].unit}


class StatsRequest(BaseModel):
    """Queries over one window of time."""

    request_type: Literal["scalar", "table", "time_series"]
    start_time_unix_seconds: Seconds
    end_time_unix_seconds: Seconds
    queries: Annotated[list[StatsQuery], Field(min_length=1, max_length=MAX_QUERIES)]
    bucket: Literal["day", "week"] | None = None
    compare: Literal["none", "previous_period"] | None = None


@router.post("/eval/v1/experiments/{experiment_id}/traces/stats/query")
def query_stats(store: Store, workspace: Workspace, experiment_id: str, request: StatsRequest) -> Response:
    """Measure the traces that started within the window, which includes the whole of its last second."""
    _check(request)
    start_s, end_s = request.start_time_unix_seconds, request.end_time_unix_seconds
    now_s = int(time.time())
    meta = {"warnings": _warnings(request), "window": _bounds(start_s, end_s), "as_of_unix_seconds": now_s}
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
        answer = {"data": _data(conn, experiment, request, start_s, end_s + 1), "meta": meta}
        if request.compare == "previous_period":
            earlier = (2 * start_s - end_s, start_s)
            answer["comparison"] = {"data": _data(conn, experiment, request, *earlier), **_bounds(*earlier)}
    return json_response(answer)


def _check(request: StatsRequest) -> None:
    if request.end_time_unix_seconds < request.start_time_unix_seconds:
        raise Refusal("The window ends before it starts.")
    if len({query.name for query in request.queries}) < len(request.queries):
        raise Refusal("Each query needs a name of its own.")
    for query in request.queries:
        if query.group_by and request.request_type != "table":
            raise Refusal(f"The query {query.name!r} has a group_by, which only a table takes.")
        if query.group_by and query.measure.startswith("latency"):
            raise Refusal(f"The query {query.name!r} has a group_by, which {query.measure} does not take.")


def _warnings(request: StatsRequest) -> list[str]:
    used = {name for query in request.queries for name in query.group_by or ()}
    used |= {condition.key for query in request.queries for condition in query.filters or ()}
    return [f"This registry records no {name}, so no span has one." for name in UNRECORDED if name in used]


def _bounds(start_s: int, end_s: int) -> Object:
    return {"start_time_unix_seconds": start_s, "end_time_unix_seconds": end_s}


def _data(
    conn: Connection, experiment: ExperimentRow, request: StatsRequest, start_s: int, stop_s: int
) -> Object:
    buckets = _buckets(request, start_s, stop_s) if request.request_type == "time_series" else None
    defaults = stats.experiment_dimensions(experiment)
    panels = [(query, _totals(query, defaults)) for query in request.queries]
    for trace in started_within(conn, experiment.key, (start_s, stop_s)):
        bucket = () if buckets is None else ((trace.start_ns // 10**9 - buckets.start) // buckets.step,)
        for _, totals in panels:
            totals.add(trace, bucket)
    body: Object
    if buckets is not None:
        body = {"series": [query.label() | {"points": _points(totals, buckets)} for query, totals in panels]}
    elif request.request_type == "table":
        body = _table(panels)
    else:
        body = {"results": [query.label() | {"value": totals.value()} for query, totals in panels]}
    return {"request_type": request.request_type, **body}


def _totals(query: StatsQuery, defaults: dict[str, str]) -> Totals:
    conditions = [given.condition() for given in query.filters or ()]
    return Totals(MEASURES[query.measure], query.group_by or (), conditions, defaults)


def _buckets(request: StatsRequest, start_s: int, stop_s: int) -> range:
    """Return when each bucket starts: at midnight UTC, and a week on a Monday."""
    step_s = 7 * _DAY_S if request.bucket == "week" else _DAY_S
    buckets = range(start_s - (start_s - _FIRST_MONDAY_S) % step_s, stop_s, step_s)
    if len(buckets) * len(request.queries) > MAX_POINTS:
        raise Refusal(f"An answer holds at most {MAX_POINTS:,} points. Ask for a shorter window.")
    return buckets


def _points(totals: Totals, buckets: range) -> list[Object]:
    return [{"timestamp_unix_seconds": at, "value": totals.value((n,))} for n, at in enumerate(buckets)]


def _table(panels: Sequence[tuple[StatsQuery, Totals]]) -> Object:
    """Make one table, in which queries with the same dimensions share their rows."""
    rows: dict[frozenset[tuple[str, str | int]], Object] = {}
    for query, totals in panels:
        for group in _ordered(query, totals):
            groups = dict(zip(query.group_by or (), group, strict=True))
            row = rows.setdefault(frozenset(groups.items()), {"groups": groups, "values": {}})
            row["values"][query.name] = totals.value(group)
    dimensions = dict.fromkeys(name for query, _ in panels for name in query.group_by or ())
    columns = [{"name": name, "column_type": "group"} for name in dimensions]
    for query, totals in panels:
        columns.append({"name": query.name, "column_type": "measure", "unit": totals.measure.unit})
    return {"columns": columns, "rows": list(rows.values())}


def _ordered(query: StatsQuery, totals: Totals) -> list[Group]:
    """Return a query's groups with the largest value first, unless the query says otherwise."""
    order = query.order or StatsOrder(by="value", direction="desc")
    groups: list[Group] = totals.groups() if query.group_by else [()]
    groups.sort(reverse=order.by == "name" and order.direction == "desc")
    if order.by == "value":
        groups.sort(key=lambda group: totals.value(group) or 0, reverse=order.direction == "desc")
    return groups[: query.limit]

"""All that a server knows of a pipeline."""

from shmfeed.plan.blocks import BlockRoute
from shmfeed.plan.estimates import TASK_SECONDS
from shmfeed.plan.generating import GeneratorRoute
from shmfeed.plan.items import ItemRoute
from shmfeed.plan.planner import ListedRoute, Route
from shmfeed.protocol import Info, Record

AnyRoute = Route | ListedRoute | BlockRoute | ItemRoute | GeneratorRoute


class Plan(Record, frozen=True, kw_only=True):
    info: Info
    route: AnyRoute
    #: Whether the user's objects differ from epoch to epoch, so that a worker serves only one.
    workers_have_epochs: bool = False
    #: How long a task should take.
    task_seconds: float = TASK_SECONDS
    #: Whether the samples of one batch can be made by several workers.
    divisible: bool = False
    #: From the first batch: its size, that of a row before map_batch, and the seconds that it took.
    batch_bytes: int = 0
    row_bytes: int = 0
    batch_seconds: float = 0.0
    #: Where no batch could be tried, the most by which maps are taken to enlarge one.
    growth_by_maps: int = 1
    #: What each process costs beyond the usual, and what the template holds for all.
    scratch_bytes: int = 0
    page_table_bytes: int = 0
    held_bytes: int = 0

"""Runs a pipeline schedule that is given as a table."""

from collections.abc import Iterable
from typing import Any

from torch.distributed.pipelining import schedules


def schedule_from_rows(rows: Iterable[Iterable[object]], *args: Any, **kwargs: Any) -> Any:
    """A row is a rank's compute actions, such as `2F0`. torch adds the sends, receives and FSDP actions."""
    schedule = schedules._PipelineScheduleRuntime(*args, **kwargs)
    order = {rank: [schedules._Action.from_str(str(action)) for action in row] for rank, row in enumerate(rows)}
    schedule.pipeline_order = order
    schedule._prepare_schedule_with_comms(order)
    return schedule

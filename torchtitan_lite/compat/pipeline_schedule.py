"""Private places in torch's pipelines that the built-in trainer needs."""

from collections.abc import Iterable
from typing import Any

from torch.distributed.pipelining import PipelineStage, schedules


class Stage(PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """torch 2.11 also greets a neighbour on the same rank, at the turn of a V, and gloo cannot send to itself."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]


def schedule_from_rows(rows: Iterable[Iterable[object]], *args: Any, **kwargs: Any) -> Any:
    """A row is a rank's compute actions, such as `2F0`. torch adds the sends, receives and FSDP actions."""
    schedule = schedules._PipelineScheduleRuntime(*args, **kwargs)
    order = {rank: [schedules._Action.from_str(str(action)) for action in row] for rank, row in enumerate(rows)}
    schedule.pipeline_order = order
    schedule._prepare_schedule_with_comms(order)
    return schedule

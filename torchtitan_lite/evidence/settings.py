"""The optimizer's settings for each parameter, step by step."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

from torchtitan_lite.core.records import GroupSettings, SettingsRecord
from torchtitan_lite.evidence.records import JobRecords

Settings = dict[str, dict[str, Any]]
"""By the name of a parameter that requires gradients: `optimizer`, `lr`, `weight_decay` and so on."""


def settings_by_step(ranks: JobRecords) -> Iterator[Settings]:
    """From a job's step 1, without end. Each is valid until the next is asked for."""
    changes: dict[int, list[tuple[int, GroupSettings]]] = defaultdict(list)
    for rank, records in reversed(ranks.items()):  # Where ranks disagree, the lowest counts.
        for record in records.all(SettingsRecord):
            changes[record.step] += [(rank, group) for group in record.groups]
    groups: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)
    settings: Settings = {}
    for step in count(1):
        for rank, group in changes.get(step, ()):
            shared = groups[rank, group.group]
            shared.update(group.settings)
            if group.parameters is not None:
                settings = {name: held for name, held in settings.items() if held is not shared}
                settings.update(dict.fromkeys(group.parameters, shared))
        yield settings

"""Joins the shards of one run into one output folder."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchtitan_lite.core.errors import DamagedEvidence, UsageError
from torchtitan_lite.core.folders import ATTEMPTS, MANIFEST
from torchtitan_lite.core.manifest import Manifest, load, save
from torchtitan_lite.report.artifacts import inside
from torchtitan_lite.results.model import RunResult
from torchtitan_lite.results.output_folder import OwnedFolder, files_in, remove_empty_staging

MOST_NAMED = 20
SETTINGS: dict[str, Callable[[RunResult], str | None]] = {
    "commit": lambda run: run.environment.commit,
    "--against": lambda run: run.against.label if run.against else None,
    "torch version": lambda run: run.environment.torch,
    "device": lambda run: run.device,
}


@dataclass(frozen=True)
class Source:
    out: Path
    result: RunResult


def in_shard_order(sources: Sequence[Source]) -> list[Source]:
    """Refuses anything but each shard of one run, once; or a single whole run."""
    shards = [(source, source.result.shard) for source in sources if source.result.shard]
    if len(sources) == 1 and not shards:
        return list(sources)
    if whole := [str(source.out) for source in sources if not source.result.shard]:
        raise UsageError(f"not run with --shard, so not a part of one run: {', '.join(whole)}")
    first, first_shard = shards[0]
    by_index: dict[int, Source] = {}
    for source, shard in shards:
        if shard.count != first_shard.count:
            raise UsageError(
                f"{first.out} is shard {first_shard.index}/{first_shard.count}, but {source.out} is shard "
                f"{shard.index}/{shard.count} of another split"
            )
        if shard.selection != first_shard.selection:
            raise UsageError(
                f"{first.out} and {source.out} are shards of different suites, or were selected or split with "
                "different flags"
            )
        if shard.index in by_index:
            raise UsageError(
                f"shard {shard.index}/{shard.count} is repeated: {by_index[shard.index].out} and {source.out}"
            )
        by_index[shard.index] = source
    count = first_shard.count
    if missing := [
        f"{index}/{count}" for index in range(1, min(count, len(shards) + MOST_NAMED) + 1) if index not in by_index
    ]:
        raise UsageError(
            f"shard {missing[0]} is missing" if len(missing) == 1 else f"shards {', '.join(missing)} are missing"
        )
    names = Counter(test.name for source in sources for test in source.result.tests)
    if repeated := [name for name, times in names.items() if times > 1]:
        raise UsageError(f"test {repeated[0]!r} is in more than one shard")
    return [by_index[index] for index in sorted(by_index)]


def refuse_overlap(sources: Sequence[Source], into: Path) -> None:
    for source in sources:
        if into.resolve().is_relative_to(source.out.resolve()):
            raise UsageError(f"--into {into} would change {source.out}; choose a folder outside it")


def merge(sources: Sequence[Source], into: Path) -> RunResult:
    """Copy the folders of the tests and references into `into`, and return the one result."""
    runs = [source.result.model_copy(deep=True) for source in sources]
    warnings = [*dict.fromkeys(warning for run in runs for warning in run.warnings), *_differences(runs)]
    copies: dict[str, Path] = {}
    renames: dict[str, dict[str, str]] = {}
    taken: set[str] = set()
    for number, (source, run) in enumerate(zip(sources, runs, strict=True), 1):
        places = _place_folders(run, number, taken)
        for old, new in places.items():
            origin = inside(source.out, old)
            if origin and origin.is_dir() and inside(into, new):
                copies[new], renames[new] = origin, places
            else:
                warnings.append(f"The folder {source.out / old} was not found or not copied.")
    for new, origin in copies.items():
        _refuse_overwriting(origin, OwnedFolder(into, new), sources)
    for new, origin in copies.items():
        target = OwnedFolder(into, new)
        _copy(origin, target, renames[new])
        warnings += target.notes
    remove_empty_staging(into)

    tests = [test for run in runs for test in run.tests]
    if len(runs) > 1:
        tests.sort(key=lambda test: (os.path.basename(test.suite_file or ""), test.suite_line or 0, test.name))
    merged = RunResult(
        folder_version=min(run.folder_version for run in runs),
        device=runs[0].device,
        seconds=max(run.seconds for run in runs),
        tests=tests,
        started_at=min((run.started_at for run in runs if run.started_at), default=None),
        environment=runs[0].environment,
        against=runs[0].against,
        references=[reference for run in runs for reference in run.references],
        definitions={name: digest for run in runs for name, digest in run.definitions.items()},
        warnings=warnings,
    )
    merged.require_a_comparison()
    return merged


def _differences(runs: Sequence[RunResult]) -> Iterator[str]:
    for name, setting in SETTINGS.items():
        if len({setting(run) for run in runs}) > 1:
            each = ", ".join(f"shard {number} {setting(run) or 'unknown'}" for number, run in enumerate(runs, 1))
            yield f"The shards differ in their {name}: {each}."


def _place_folders(run: RunResult, number: int, taken: set[str]) -> dict[str, str]:
    """Each folder's place in the merge. Shards run a shared reference once each, and each keeps its own."""
    places = {test.folder: test.folder for test in run.tests if test.folder}
    for reference in run.references:
        old = reference.folder
        if old in taken:
            reference.name += f" (shard {number})"
            reference.folder += f"@shard{number}"
        places[old] = reference.folder
    taken.update(places.values())
    for test in run.tests:
        for comparison in test.comparisons:
            comparison.folder = comparison.folder and places.get(comparison.folder, comparison.folder)
    return places


def _refuse_overwriting(origin: Path, folder: OwnedFolder, sources: Sequence[Source]) -> None:
    target = folder.path
    for source in sources:
        if source.out.resolve().is_relative_to(target.resolve()) or target.resolve().is_relative_to(
            source.out.resolve()
        ):
            raise UsageError(f"{target} would be written over {source.out}; choose another folder for --into")
    folder.refuse_if_foreign()
    foreign = set(folder.users_files())
    for name in files_in(origin) if foreign else ():
        for part in map(str, (Path(name), *Path(name).parents)):
            if part in foreign:
                raise UsageError(f"{target / part} was not written by titan-test; move it away")


def _relink_references(folder: Path, places: Mapping[str, str]) -> None:
    """Point the manifests, those of earlier attempts too, at the references' new folders."""
    for path in (*folder.glob(MANIFEST), *folder.glob(f"{ATTEMPTS}/*/{MANIFEST}")):
        with suppress(DamagedEvidence):  # `check` will report it.
            manifest = load(Manifest, path)
            before = manifest.model_copy(deep=True)
            manifest.repeats = {kind: places.get(old, old) for kind, old in manifest.repeats.items()}
            for link in manifest.references:
                link.folder = places.get(link.folder, link.folder)
            if manifest != before:
                save(manifest, path)


def _copy(origin: Path, folder: OwnedFolder, places: Mapping[str, str]) -> None:
    target = folder.path
    try:
        folder.begin()
        folder.collect()
        # Links stay links; a pipe or a socket has nothing to copy.
        names = [name for name in files_in(origin) if (origin / name).is_symlink() or (origin / name).is_file()]
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin / name, target / name, follow_symlinks=False)
        _relink_references(target, places)
        folder.end(also_own=names)
    except OSError as error:
        raise UsageError(f"cannot copy {origin} to {target}: {error.strerror or error}") from None

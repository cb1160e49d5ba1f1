"""Makes the ranks out of the workers that a one-rank script starts with `torch.multiprocessing.spawn`."""

import multiprocessing.spawn
import os
import runpy
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import wrapt

from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.core.live import LIMIT_REACHED, WORKERS, Process, Progress, Workers
from torchtitan_lite.core.records import NotRecordedRecord, StepRecord
from torchtitan_lite.launch.isolation import guard
from torchtitan_lite.launch.isolation.view import View
from torchtitan_lite.launch.job import BOOT, JobSpec
from torchtitan_lite.launch.rank import RankProcess
from torchtitan_lite.probe.context import Instrument, Original, record_line
from torchtitan_lite.probe.install import install_probe

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "ROLE_RANK")
_SIZE_VARIABLES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE")

_process: RankProcess | None = None
"""This process's probe: inherited by a forked worker, and installed by `_install_in_worker` in a new interpreter."""


def track_workers(process: RankProcess, libraries: str) -> None:
    global _process
    _process = process
    parent = _Parent(process, libraries)

    def start_processes(
        original: Original,
        /,
        fn: Original,
        args: Any = (),
        nprocs: int = 1,
        join: bool = True,
        *more: Any,
        **options: Any,
    ) -> Any:
        if not parent.can_hand_over():
            return original(fn, args, nprocs, join, *more, **options)
        workers = parent.start(lambda main: original(main, args, nprocs, False, *more, **options), fn, nprocs)
        while join and not workers.join():
            pass
        return None if join else workers

    def patch(_package: Any) -> None:  # Sooner, the package would copy the submodule's wrapper, and wrap it again.
        for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
            intercept((module, "start_processes"), start_processes)

    wrapt.register_post_import_hook(patch, "torch.multiprocessing")


class _Parent(Instrument):
    """The script's first process. It stops being rank 0 while its workers run, and for good if they train."""

    def __init__(self, process: RankProcess, libraries: str) -> None:
        super().__init__(process.context)
        self._process = process
        self._libraries = libraries
        self._launcher_env = dict(os.environ)
        self._pid = os.getpid()
        self._has_optimizer = False
        self._workers_trained = False
        self._workers: Any = None
        process.context.add(self)

    def optimizer_created(self, optimizer: object) -> None:
        self._has_optimizer = True

    def can_hand_over(self) -> bool:
        if os.getpid() != self._pid or self._workers or self._has_optimizer:
            return False
        if self._workers_trained:
            self._report_later_workers()
        return not (self._workers_trained or sys.modules["torch.distributed"].is_initialized())

    def _report_later_workers(self) -> None:
        record = NotRecordedRecord("spawned workers", 1, "later_workers", kinds=[StepRecord.kind])
        with self._process.spec.folders.record_file(0).open("a", encoding="utf-8") as file:
            file.write(record_line(record))

    def start(
        self, start_workers: Callable[[Callable[..., Any]], Any], function: Callable[..., Any], count: int
    ) -> Any:
        spec = self._process.spec
        self._process.context.stop_recording()
        for name in spec.live.names():
            if name.startswith("worker"):
                spec.live.delete(name)
        spec.live.write(WORKERS, Workers(count))
        preparation_data = multiprocessing.spawn.get_preparation_data
        # A new interpreter unpickles this data before it imports the script, so the probe is there first.
        setup = (
            _Call(runpy.run_path, (BOOT, {"libraries": self._libraries}, "spawned_worker")),
            _Call(_install_in_worker, (spec.to_json(),)),
        )
        multiprocessing.spawn.get_preparation_data = lambda name: {**preparation_data(name), "titan_test": setup}
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        try:
            workers = self._workers = start_workers(_WorkerMain(function, self._worker_variables(count, port), port))
        except BaseException:
            spec.live.delete(WORKERS)
            raise
        finally:
            multiprocessing.spawn.get_preparation_data = preparation_data
        join = workers.join

        def join_and_record(*args: Any, **kwargs: Any) -> bool:
            try:
                done = join(*args, **kwargs)
            except Exception as error:
                self._record_failure(getattr(error, "error_index", None))
                raise
            if done:
                self.finish()
                if LIMIT_REACHED in spec.live.names():  # The rest of the script expects training to be complete.
                    os._exit(0)
            return done

        workers.join = join_and_record
        return workers

    def _worker_variables(self, count: int, port: int) -> dict[str, str | None]:
        """New values for those of the launcher's variables that the script has not changed. None is the rank."""
        values = {
            **dict.fromkeys(_RANK_VARIABLES),
            **dict.fromkeys(_SIZE_VARIABLES, str(count)),
            "MASTER_PORT": str(port),
        }
        return {name: value for name, value in values.items() if os.environ.get(name) == self._launcher_env[name]}

    def _record_failure(self, index: int | None) -> None:
        """torch has already ended the other workers, so their exit codes mean nothing."""
        if index is not None:
            exit_code = self._workers.processes[index].exitcode
            self._process.spec.live.write(f"worker{index}.process", Process(exit_code=exit_code))

    def finish(self) -> None:
        """Once every worker has exited with code 0, the watchdog follows this process again."""
        if not self._workers:
            return
        if self._process.exit_code == 0:  # The script ended without joining, and Python would join them next.
            for worker in self._workers.processes:
                worker.join(0 if worker.daemon else None)
        if any(worker.exitcode != 0 for worker in self._workers.processes):
            return
        live, count = self._process.spec.live, len(self._workers.processes)
        self._workers = None
        progress = [live.read(f"worker{index}.progress", Progress) for index in range(count)]
        self._workers_trained = any(worker and worker.steps_done for worker in progress)
        if not self._workers_trained:  # They did other work, such as preparing data.
            for index in range(count):
                self._process.spec.folders.record_file(index).unlink(missing_ok=True)
            self._process.context.start_recording(0)
        live.delete(WORKERS)


@dataclass
class _Call:
    """Unpickling it calls the function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self.function, self.args


def _install_in_worker(spec_json: str) -> None:
    global _process
    _process = RankProcess(spec := JobSpec.from_json(spec_json))
    if spec.view:
        guard.install(View.of(spec.view))
    install_probe(_process.context)


@dataclass
class _WorkerMain:
    function: Callable[..., Any]
    variables: dict[str, str | None]
    free_port: int

    def __call__(self, index: int, *args: Any) -> None:
        assert _process is not None
        os.environ.update({name: value or str(index) for name, value in self.variables.items()})
        # With this set, worker 0 would not start the store that the other workers connect to.
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        self._move_first_port()
        _process.run_as_worker(index, lambda: self.function(index, *args))

    def _move_first_port(self) -> None:
        """Jobs of one script run side by side, and a port that the script fixes would join their ranks."""
        moved: dict[int, int] = {}

        def create_store(original: Original, /, hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
            if not moved:
                moved[port] = self.free_port
            if port in moved and os.environ.get("MASTER_PORT") == str(port):
                os.environ["MASTER_PORT"] = str(moved[port])
            return original(hostname, moved.get(port, port), *args, **kwargs)

        intercept(("torch.distributed.rendezvous", "_create_c10d_store"), create_store)

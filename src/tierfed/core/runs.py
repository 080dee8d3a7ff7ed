"""A run's folder. Files are replaced whole, and `summary.json` comes last, so a kill loses only time."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tierfed.core.errors import InputError
from tierfed.core.job import Job, read_job

FORMAT = 1
JOB, SCHEMA, MODEL, PERSONAL = "job.toml", "schema.json", "model.safetensors", "personal.safetensors"
HISTORY, REPORT, SUMMARY, CHECKPOINT = (
    "history.jsonl",
    "report.html",
    "summary.json",
    "checkpoint.safetensors",
)
FEDERATION = ".federation"  # The checkpoint of `--engine processes`.
_FILES = (FEDERATION, JOB, SCHEMA, MODEL, PERSONAL, HISTORY, REPORT, SUMMARY, CHECKPOINT)


def check_format(version: Any, path: Path) -> None:
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads {FORMAT}. Upgrade tierfed.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path to write. If the block succeeds it becomes `path`, durably and in one step."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists.")
    if path.exists() and not path.is_file():  # A pipe or a device is written to, never replaced.
        yield path
        return
    scratch = path.with_name(f".{path.name}.part")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @property
    def finished(self) -> bool:
        return (self.path / SUMMARY).exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is training {self.path}. Wait for it, or stop it.") from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def created(self, job: Job) -> Iterator[None]:
        """Start a new run here. If the job is refused before it has a checkpoint, nothing is left behind."""
        existed = self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make the folder {self.path}: {error.strerror}. Choose another out."
            ) from error
        with self.locked():
            if taken := [name for name in _FILES if (self.path / name).exists()]:
                how = f"--init-from {self.path}" if self.finished else f"tierfed train --resume {self.path}"
                raise InputError(
                    f"{self.path} already has {taken[0]}, and a run is never overwritten. Choose another out. "
                    f"To go on with that run: {how}"
                )
            self.write(JOB, job.to_toml())
            try:
                yield
                return
            except (InputError, ImportError) as error:
                if any((self.path / name).exists() for name in (CHECKPOINT, f"{FEDERATION}/cast.json")):
                    raise
                refusal = error
                (self.path / JOB).unlink()
                self.drop_checkpoint()
        (self.path / ".lock").unlink(missing_ok=True)
        if not existed:
            self.path.rmdir()
        raise refusal

    def drop_checkpoint(self) -> None:
        (self.path / CHECKPOINT).unlink(missing_ok=True)
        shutil.rmtree(self.path / FEDERATION, ignore_errors=True)

    def job(self) -> Job:
        if not (self.path / JOB).is_file():
            raise InputError(f"There is no run in {self.path}: it has no {JOB}. {self._where_instead()}")
        return read_job(self.path / JOB).model_copy(update={"out": str(self.path)})

    def _where_instead(self) -> str:
        if self.path.is_file():
            inside = self.path.name in _FILES
            return (
                f"Give its folder, {self.path.parent}."
                if inside
                else "Give the run's folder before the data."
            )
        if within := sorted(self.path.glob(f"*/{JOB}"), key=lambda job: job.stat().st_mtime):
            return f"The newest run in it is {within[-1].parent}."
        return "Check the path, or train anew."

    def require_finished(self) -> None:
        self.job()
        if not self.finished:
            raise InputError(f"The run in {self.path} is unfinished. Run: tierfed train --resume {self.path}")

    def summary(self) -> dict[str, Any]:
        self.require_finished()
        try:
            summary: dict[str, Any] = json.loads((self.path / SUMMARY).read_bytes())
        except ValueError as error:
            raise InputError(
                f"{self.path / SUMMARY} is damaged ({error}). Restore it from a copy."
            ) from error
        check_format(summary.get("format"), self.path / SUMMARY)
        return summary

    def write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def history(self, rounds: int | None = None) -> list[dict[str, Any]]:
        """The first `rounds` records. After a kill, lines past the checkpoint may be cut short."""
        path = self.path / HISTORY
        return [json.loads(line) for line in path.read_bytes().splitlines()[:rounds]] if path.exists() else []

    def write_history(self, records: list[dict[str, Any]]) -> None:
        self.write(HISTORY, "".join(json.dumps(record) + "\n" for record in records))

    def rewind(self, rounds: int) -> list[dict[str, Any]]:
        self.write_history(kept := self.history(rounds))
        return kept

    def append(self, record: Mapping[str, Any], *, durably: bool) -> None:
        with (self.path / HISTORY).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
            if durably:
                file.flush()
                os.fsync(file.fileno())

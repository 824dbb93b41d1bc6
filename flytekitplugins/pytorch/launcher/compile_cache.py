"""Keeps `torch.compile`'s cache directory across the pods and attempts of an execution.

torch's own `save_cache_artifacts` omits the libraries that the C++ compiler has built.
"""

import getpass
import os
import platform
import re
import stat
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from ..job_context import JobContext
from ..log import log
from ..repository.stamps import Stamp, Stamps, scan_directory
from ..storage import list_names, start_in_daemon_thread

POLL_SECONDS = 2.0
MAX_BYTES = 2 << 30
_POLL_SECONDS_PER_SCAN_SECOND = 500
_RESTORE_TIMEOUT_SECONDS = 15.0  # After that, the download continues while the ranks start.
_FINAL_UPLOAD_TIMEOUT_SECONDS = 3.0
_CLOCK_TICK_NS = 10**7  # A file's time may lag by this much.
_DIRECTORY_NAME = ".compile-cache"  # A training's name cannot start with a dot.
_SKIPPED_DIRECTORIES = ("locks/", "precompiled_headers/")


@contextmanager
def keep_compile_cache(job_context: JobContext, env: Mapping[str, str], pod_index: int) -> Iterator[None]:
    """Restore the directory, and upload what has changed in it until the block ends. No error fails the job."""
    if not job_context.get_checkpoint_roots():
        yield
        return
    cache, has_ended = _CompileCache(job_context, _find_directory(env), pod_index), threading.Event()
    wait([start_in_daemon_thread(cache.restore, "flyte-pytorch-compile-cache")], _RESTORE_TIMEOUT_SECONDS)
    uploads = start_in_daemon_thread(lambda: cache.upload_until(has_ended), "flyte-pytorch-compile-cache")
    try:
        yield
    finally:
        has_ended.set()
        wait([uploads], _FINAL_UPLOAD_TIMEOUT_SECONDS)


class _CompileCache:
    def __init__(self, job_context: JobContext, directory: Path, pod_index: int) -> None:
        self._directory, self._start_time_ns = directory, time.time_ns() - _CLOCK_TICK_NS
        self._remote_directories = [f"{root}/{_DIRECTORY_NAME}" for root in job_context.get_checkpoint_roots()]
        self._filesystem = job_context.get_filesystem(self._remote_directories[0])
        self._name_prefix = f"{_identify_processor()}-"  # The libraries are compiled for it.
        self._name = f"{self._name_prefix}{pod_index}.tar.gz"

    def restore(self) -> None:
        """Take this pod's archive, or else another's. Each file appears atomically, and none is replaced."""
        for remote_directory in self._remote_directories:
            with suppress(Exception):
                names = list_names(self._filesystem, remote_directory)
                if names := [name for name in names if name.startswith(self._name_prefix)]:
                    return self._extract(f"{remote_directory}/{self._name if self._name in names else names[0]}")

    def _extract(self, path: str) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._directory.parent) as scratch:
            self._filesystem.get_file(path, archive_path := f"{scratch}/archive")
            with tarfile.open(archive_path) as archive:
                archive.extractall(files := Path(scratch, "files"), filter="data")
            for source in filter(Path.is_file, list(files.rglob("*"))):
                if not (destination := self._directory / source.relative_to(files)).exists():
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    os.utime(source)  # It counts as new, so the next attempt finds it in this one's storage.
                    source.rename(destination)

    def upload_until(self, has_ended: threading.Event) -> None:
        """Upload once nothing has changed between two scans."""
        uploaded, previous, delay, is_last = dict[str, Stamp](), dict[str, Stamp](), POLL_SECONDS, False
        while not is_last:
            is_last, start_cpu_time = has_ended.wait(delay), time.thread_time()
            stamps = self._scan()
            delay = max(POLL_SECONDS, _POLL_SECONDS_PER_SCAN_SECOND * (time.thread_time() - start_cpu_time))
            if sum(stamp.size for stamp in stamps.values()) > MAX_BYTES:
                return log.warning("%s exceeds %d GiB, so it is no longer uploaded.", self._directory, MAX_BYTES >> 30)
            if stamps and stamps != uploaded and (stamps == previous or is_last):
                with suppress(Exception):  # The next scan tries again.
                    self._upload(stamps)
                    uploaded = stamps
            previous = stamps

    def _scan(self) -> Stamps:
        """Older files are part of the image or of a volume."""
        return {
            path: stamp
            for path, stamp in scan_directory(self._directory).items()
            if stat.S_ISREG(stamp.mode)
            and stamp.mtime_ns >= self._start_time_ns
            and not path.startswith(_SKIPPED_DIRECTORIES)
        }

    def _upload(self, stamps: Stamps) -> None:
        with tempfile.NamedTemporaryFile() as file:
            with tarfile.open(file.name, "w:gz", compresslevel=1) as archive:
                for path in stamps:
                    with suppress(FileNotFoundError):
                        if not _is_incomplete_library(self._directory / path):
                            archive.add(self._directory / path, path)
            self._filesystem.put_file(file.name, f"{self._remote_directories[0]}/{self._name}")


def _is_incomplete_library(path: Path) -> bool:
    """torch renames its other files into place. The linker writes in place, and its header last."""
    with path.open("rb") as file:
        return path.suffix == ".so" and file.read(4) != b"\x7fELF"


def _find_directory(env: Mapping[str, str]) -> Path:
    user = f"uid_{os.getuid()}"
    with suppress(OSError, KeyError):  # The container's user may have no name.
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    return Path(env.get("TORCHINDUCTOR_CACHE_DIR") or Path(tempfile.gettempdir(), f"torchinductor_{user}")).absolute()


def _identify_processor() -> str:
    features = ""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return xxhash.xxh3_64_hexdigest(f"{platform.machine()} {features}".encode())

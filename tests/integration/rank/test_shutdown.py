"""A rank exits as a Python program does."""

import gzip
import zipfile

import pandas
import pytest
from tasks import console, values


@pytest.mark.real_processes
def test_exit_joins_threads_runs_handlers_and_flushes_files(tmp_path):
    console.defer_work_to_exit(directory=str(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["thread handler"] * 2


@pytest.mark.frameworks
def test_exit_closes_open_writers(run_task, tmp_path):
    run_task(values.leave_writers_open, directory=str(tmp_path))
    for rank in (0, 1):
        assert gzip.decompress((tmp_path / f"{rank}.gz").read_bytes()) == b"row"
        assert zipfile.Path(tmp_path / f"{rank}.zip", "a").read_text() == "row"
        assert pandas.read_parquet(tmp_path / f"{rank}.parquet")["a"].tolist() == [1]
        assert (tmp_path / f"{rank}.bin").read_bytes() == b"row"
        assert (tmp_path / f"{rank}.txt").read_text() == "closed once"


def test_exit_does_not_close_sockets_that_daemon_threads_use(capfd):
    console.leave_event_loop_running()
    assert "Bad file descriptor" not in "".join(capfd.readouterr())

"""Object stores on loopback, with dummy keys. As a script, this is an S3 server that injects faults."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from programs import BIN, build_program_env, find_free_port, wait_until

ERROR_CODES = {403: "AccessDenied", 500: "InternalError"}


@contextmanager
def run_server(command, port, directory, **env):
    """Yield the path of the server's log, which has a line for each request."""

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with (log_path := directory / "requests").open("wb") as log:
        arguments = list(map(str, command))
        server = subprocess.Popen(arguments, cwd=directory, env=build_program_env(**env), stdout=log, stderr=log)
    try:
        wait_until(is_listening, f"the server {command[:2]}")
        yield log_path
    finally:
        server.kill()
        server.wait()


@contextmanager
def open_s3_bucket(directory):
    port, faults_path = find_free_port(), directory / "faults.json"
    endpoint = f"http://127.0.0.1:{port}"

    @contextmanager
    def inject_fault(pattern, fault):
        """Requests whose method, path and query match `pattern` get the HTTP status `fault`, or with "stall" none."""
        (temporary_path := directory / "faults.tmp").write_text(json.dumps([pattern, fault]))
        temporary_path.rename(faults_path)
        try:
            yield
        finally:
            faults_path.unlink()

    with run_server([sys.executable, __file__, port, faults_path], port, directory) as requests:
        files = fsspec.filesystem("s3", key="dummy", secret="dummy", endpoint_url=endpoint, use_listings_cache=False)
        files.mkdir("flyte")
        env = {"FLYTE_AWS_ENDPOINT": endpoint}
        env |= {f"FLYTE_AWS_{name}": "dummy" for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")}
        yield SimpleNamespace(url="s3://flyte", files=files, env=env, requests=requests, inject_fault=inject_fault)


@contextmanager
def open_azure_bucket(directory):
    if not (program := shutil.which("azurite-blob", path=BIN) or shutil.which("azurite-blob")):
        pytest.skip("needs Azurite: run `make azurite`")
    port, key = find_free_port(), "ZHVtbXk="
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    connection = f"AccountName=dummy;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/dummy;"
    with run_server(command, port, directory, AZURITE_ACCOUNTS=f"dummy:{key}") as requests:
        files = fsspec.filesystem("abfs", connection_string=connection, use_listings_cache=False)
        files.mkdir("flyte")
        env = {"AZURE_STORAGE_CONNECTION_STRING": connection, "FLYTE_PERSISTENCE_ATTACH_EXECUTION_METADATA": "false"}
        # For obstore, which reads no connection string.
        env |= {"AZURE_STORAGE_ACCOUNT_NAME": "dummy", "AZURE_STORAGE_ACCOUNT_KEY": key}
        env |= {"AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/dummy"}
        yield SimpleNamespace(url="abfs://flyte", files=files, env=env, requests=requests, connection=connection)


@contextmanager
def open_gcs_bucket(directory):
    port = find_free_port()
    command = [BIN / "gcp-storage-emulator", "start", "--host=127.0.0.1", f"--port={port}", "--in-memory"]
    env = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}", "FSSPEC_GS_TOKEN": "anon", "FSSPEC_GCS_TOKEN": "anon"}
    with (
        run_server([*command, "--default-bucket=flyte"], port, directory) as requests,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("STORAGE_EMULATOR_HOST", env["STORAGE_EMULATOR_HOST"])
        files = fsspec.filesystem(
            "gs", token="anon", endpoint_url=env["STORAGE_EMULATOR_HOST"], use_listings_cache=False
        )
        yield SimpleNamespace(url="gs://flyte", files=files, env=env, requests=requests)


def serve_s3(port, faults_path):
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import run_simple

    moto_application = DomainDispatcherApplication(create_backend_app)

    def find_fault(request):
        with suppress(FileNotFoundError):
            pattern, fault = json.loads(faults_path.read_text())
            return fault if re.search(pattern, request) else None

    def handle_request(environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        if (fault := find_fault(request)) is None:
            return moto_application(environ, start_response)
        print("fault", request, flush=True)
        while find_fault(request) == "stall":
            time.sleep(0.05)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        status = 500 if fault == "stall" else fault
        start_response(f"{status} Fault", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{ERROR_CODES[status]}</Code><Message>Injected</Message></Error>".encode()]

    run_simple("127.0.0.1", port, handle_request, threaded=True)


if __name__ == "__main__":
    serve_s3(int(sys.argv[1]), Path(sys.argv[2]))

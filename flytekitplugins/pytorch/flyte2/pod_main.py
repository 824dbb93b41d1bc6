"""The registered command, which is a pod's first process. It imports neither the user's module nor torch."""

import os
import signal


def main() -> None:
    # Kubernetes sends SIGTERM once, and process 1 would discard it until it has a handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    from ..launcher.launch import ProcessSetup, set_up_pod_process
    from ..settings import Settings

    settings: Settings | RuntimeError
    try:
        settings = Settings.read_registered(os.environ)
        process = set_up_pod_process(settings, allows_in_process=not settings.pods_are_restarted)
    except RuntimeError as error:
        settings, process = error, ProcessSetup()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    from .pod import run_pod  # Only after the forks, because importing the SDK starts a thread.

    run_pod(obj=(settings, process))

"""The supervisor: a pod's first process, or the local caller, which starts, monitors and stops ranks."""

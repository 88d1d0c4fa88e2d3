"""Initialisation of local worker processes."""

import os
import sys
import threading
import time

from trialwise.util.gc_tuning import reduce_gc


def start_worker(parent_pid: int) -> None:
    """Tune garbage collection, and make this worker exit when the process `parent_pid` does."""
    reduce_gc()
    threading.Thread(target=_wait_for_parent_exit, args=[parent_pid], daemon=True).start()


def _wait_for_parent_exit(parent_pid: int) -> None:
    """Block until the process `parent_pid` ends, then exit. A killed parent cannot stop its workers."""
    if sys.platform == "win32":
        import _winapi

        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent_pid), _winapi.INFINITE)
    else:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
    os._exit(1)

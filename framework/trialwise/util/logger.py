"""The logger for progress messages. Silence it with `logging.getLogger("trialwise").setLevel(...)`."""

import logging
import sys


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a notebook may replace after import."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


log = logging.getLogger("trialwise")
log.addHandler(_StderrHandler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)

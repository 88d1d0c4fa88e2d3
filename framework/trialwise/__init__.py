"""Fit and compare trial-by-trial models of behaviour.

The public names are listed in `__init__.pyi`. They load on first use, so that `trialwise --help` and worker processes
import only what they need.
"""

import os
import sys

import lazy_loader

if sys.platform == "darwin":  # threadpoolctl cannot limit Accelerate, whose sums would depend on the core count.
    os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

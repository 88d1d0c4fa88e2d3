"""Run the benchmarks, or those that are named, and print Markdown tables. Keep the machine otherwise idle."""

import sys
from importlib import import_module

SUITES = (
    "headlines",
    "kernels",
    "peer",
    "plain_loops",
    "posteriors",
    "scaling",
    "workers",
    "sweep",
    "two_stage_checks",
    "population_checks",
    "design_checks",
    "choice_checks",
    "correlation_checks",
    "sequence_checks",
    "null_studies",
    "pooled_studies",
    "learning_tests",
    "learner_recovery",
)

if __name__ == "__main__":
    for name in sys.argv[1:] or SUITES:
        if name not in SUITES:
            sys.exit(f"Choose from: {', '.join(SUITES)}")
        import_module(name).main()

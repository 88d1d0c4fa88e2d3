"""One model's posterior draws: their file format, and their conversion for ArviZ."""

from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from trialwise.storage.writers import replace_atomically
from trialwise.util.arrays import Array
from trialwise.util.errors import InputError


class ModelDraws(NamedTuple):
    group: Array
    """By chain, draw and quantity, on the unconstrained scale."""
    labels: Array
    """For each quantity: its kind, parameter, level, and term or other entry. The means come first."""
    subjects: Array
    """By chain, draw, subject and entry, on the natural scale. The entries are those of the means."""
    ids: Array
    hyperparameters: Array = np.empty((0, 0, 0))
    """The sampler's vectors by chain and draw, from which `group` is derived. Empty in format version 2."""

    def save(self, path: Path) -> None:
        with replace_atomically(path) as temporary, temporary.open("wb") as file:
            np.savez(file, **self._asdict())

    @classmethod
    def load(cls, path: Path) -> ModelDraws:
        """Read the draws at `path`. Raise `FileNotFoundError` if the file is missing, and `ValueError` if corrupt."""
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return cls(*(arrays[name] for name in cls._fields if name in arrays or name not in cls._field_defaults))
        except (KeyError, EOFError, BadZipFile) as error:
            raise ValueError(f"{path} is not a complete file of draws") from error

    @property
    def names(self) -> list[str]:
        """The names of the group quantities, as in `mean_w`, `sd_w[drug]` and `effect_w:group[T.patient]`."""
        return [
            f"{kind}_{_format_entry(parameter, level)}{':' if other else ''}{other}"
            for kind, parameter, level, other in self.labels
        ]

    def to_arviz(self, log_likelihood: Array | None = None) -> Any:
        """Return a `DataTree` whose posterior has a variable for each group quantity and each subject parameter.

        `log_likelihood` is by chain, draw and subject.
        """
        try:
            import arviz
        except ImportError:
            raise InputError("`to_arviz` needs ArviZ 1.0 or later. Install it with: pip install arviz") from None
        group_variables = dict(zip(self.names, np.moveaxis(self.group, 2, 0), strict=True))
        entries = [_format_entry(parameter, level) for kind, parameter, level, _ in self.labels if kind == "mean"]
        subject_variables = dict(zip(entries, np.moveaxis(self.subjects, 3, 0), strict=True))
        variables = {
            name.replace("/", "\N{DIVISION SLASH}"): values
            for name, values in (group_variables | subject_variables).items()
        }
        dims = {name: ["subject"] for name in list(variables)[len(group_variables) :]}
        groups = {"posterior": variables}
        if log_likelihood is not None:
            groups["log_likelihood"] = {"log_evidence": log_likelihood}
            dims["log_evidence"] = ["subject"]
        return arviz.from_dict(groups, coords={"subject": self.ids.tolist()}, dims=dims)


def _format_entry(parameter: str, level: str) -> str:
    return f"{parameter}[{level}]" if level else str(parameter)

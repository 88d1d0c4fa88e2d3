"""`Results` and `load`: stored results, and the task, fitter and models that are restored from them."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from trialwise.core.dataset import Dataset
from trialwise.core.fitter import Fitter, build_design
from trialwise.core.model import Model
from trialwise.discovery.registry import Plugins, Registry
from trialwise.inference.unit_design import UnitDesign
from trialwise.storage import result_directory
from trialwise.storage.manifest import FORMAT_VERSION
from trialwise.storage.results import StoredResults
from trialwise.util.errors import InputError
from trialwise.util.logger import log
from trialwise.util.paths import as_path
from trialwise.workflows.saved_settings import configure_as_fitted, require_unedited_model


class Results(StoredResults):
    """The tables of a study, as DataFrames: `.models` (best first), `.evidence`, `.parameters`, `.group`, `.units`.

    `.problems` has a row for each problem. Any other name in `.tables`, such as a fitter's own table, works in the
    same way. `.manifest` records how they were produced.
    """

    passed_models: Sequence[Model] = ()
    """The model objects that `fit` was given, which later calls on these results use. They are not pickled."""
    _cached_dataset: tuple[Registry, Dataset] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"passed_models": (), "_cached_dataset": None}

    def dataset(self, registry: Registry) -> Dataset:
        """Return the dataset that was fitted.

        Args:
            registry: The available components.

        Returns:
            The trials, with the task configured as it was in the fit.
        """
        if self._cached_dataset is None or self._cached_dataset[0] is not registry:
            data = self.manifest.data
            task = configure_as_fitted(registry.get("tasks", self.manifest.task), self.provenance)
            task = task.scoring(data.outcome_spec)
            dataset = Dataset(task, self._get_data(), data.notes, data.covariates, group=data.group)
            self._cached_dataset = (registry, dataset)
        return self._cached_dataset[1]

    def fitter(self, registry: Registry) -> Fitter:
        """Return the fitter that was used.

        Args:
            registry: The available components.

        Returns:
            The fitter, with the fit's settings.
        """
        if self.manifest.fitter is None:
            raise InputError("These results are from `describe`, so they have no fitter. Run `trialwise fit` first.")
        return configure_as_fitted(registry.get("fitters", self.manifest.fitter), self.provenance)

    def model_objects(self, names: Iterable[str], registry: Registry, dataset: Dataset) -> list[Model]:
        """Return fitted models, configured as they were in the fit. A result directory stores no code.

        Args:
            names: The models' full names.
            registry: The available components, which must include any model that is not in `passed_models`.
            dataset: The return value of `dataset`.

        Returns:
            The models, in the order of `names`.
        """
        registry.add_fitted_models(self.passed_models)
        names = list(names)
        available = registry.get_task_models(self.manifest.task, names)
        provenance = self.provenance
        models = []
        for name in names:
            if name not in available:
                raise InputError(
                    f"The model {name} is not installed. Give its file with --plugin, or select others with --models. "
                    "In Python, you can also pass the model object, or call `register` on it."
                )
            model = dataset.ready(configure_as_fitted(available[name], provenance), {})
            require_unedited_model(model, provenance, registry)
            models.append(model)
        return models

    def to_arviz(self, model: str | None = None, *, log_likelihood: bool = True, plugins: Plugins = ()) -> Any:
        """A sampled model's draws, for `arviz.summary`, `arviz.loo`, `arviz.compare` and ArviZ's plots.

        Args:
            model: The model's full name. By default, the best of those that were sampled.
            log_likelihood: Whether to compute that group, which takes about as long as `sample` did.
            plugins: Python files that define the model, which that group needs.

        Returns:
            A posterior with the group's `mean_NAME`, `sd_NAME`, `effect_NAME:TERM` and `correlation_NAME:OTHER` on the
            unconstrained scale, and each subject's `NAME` on the natural scale. The group `log_likelihood` has each
            subject's `log_evidence` under each draw of the group's values, so LOO leaves out whole subjects.
        """
        from trialwise.workflows import posterior_sampling

        draws = self.draws(model)
        if not log_likelihood:
            return draws.to_arviz()
        name = model or self.posterior["model"].iloc[0]
        if not draws.hyperparameters.size:
            log.warning("%s was sampled by an older release, so it has no log_likelihood. Run `sample` again.", name)
            return draws.to_arviz()
        registry = Registry(plugins)
        try:
            dataset = self.dataset(registry)
            [fitted_model] = self.model_objects([name], registry, dataset)
            fitter = self.fitter(registry)
        except InputError as error:
            log.warning("The draws have no log_likelihood. %s", error)
            return draws.to_arviz()
        rows = [row for row, subject in enumerate(dataset.subjects) if subject.n_observations]
        fitted_model = fitter.extend_model(fitted_model, dataset.subjects)
        design = build_design(fitter.questions, fitted_model, dataset.subjects).take(rows)
        if isinstance(design, UnitDesign):
            log.warning("%s has parameters for each unit, so its draws have no log_likelihood.", name)
            return draws.to_arviz()
        subjects = [dataset.subjects[row] for row in rows]
        record = self.manifest.posterior[name]
        return draws.to_arviz(posterior_sampling.compute_log_evidence(fitted_model, subjects, design, draws, record))


def load(folder: str | os.PathLike[str] | Results) -> Results:
    """Open a result directory.

    Args:
        folder: The directory's path. A `Results` object is returned unchanged.

    Returns:
        The results. Each table is read on first use, and raises `InputError` if its file has been modified.
    """
    if isinstance(folder, Results):
        return folder
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"Expected a result directory or a `Results` object, not a {type(folder).__name__}.")
    directory = as_path(folder)
    manifest = result_directory.read_complete_manifest(directory)
    read_table = partial(result_directory.read_table, directory, manifest)
    read_trials = partial(result_directory.read_trials, directory, manifest)
    return Results(manifest, read_table, read_trials, directory)


def log_old_format(directory: object, fitted_in_format: int) -> None:
    """Tell the user how `directory` is refitted, if it was fitted in an older format version."""
    if fitted_in_format < FORMAT_VERSION:
        log.info(
            "%s was fitted by an older release (format version %d). New fits and simulations use the current code "
            "with the saved settings, and with later additions turned off.",
            directory,
            fitted_in_format,
        )

"""Fitting many models to one dataset: splitting the work into jobs, and running those that are not cached."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trialwise.core.comparator import compute_gaps, get_ranking_columns, scored_models
from trialwise.core.dataset import Dataset
from trialwise.core.fitter import Fitter, estimate_fit_seconds, fit_as_json
from trialwise.core.model import Model
from trialwise.core.subject import Subject
from trialwise.parallel.executor import JobExecutor, JobFailure
from trialwise.storage.job_cache import JobCache, compute_cache_key
from trialwise.storage.manifest import ModelRecord
from trialwise.util.arrays import Columns
from trialwise.util.errors import InputError
from trialwise.util.logger import log
from trialwise.workflows.nuisance_search import propose_variants
from trialwise.workflows.result_tables import FitJobResult, summarise_fit

_MAX_UNSCREENED_MODELS = 32
_MAX_LEADERS = 8
# The name of a pass is part of the cache keys of its jobs.
_SCREENING_PASS = "-screened"
_FULL_PASS = ""
_PRECISE_PASS = "-precise"
_PROGRESS_LABELS = {_SCREENING_PASS: "Screening", _FULL_PASS: "Fitting", _PRECISE_PASS: "Refitting the leaders"}

type FitsByModel = dict[str, list[FitJobResult]]
type _Summaries = dict[str, dict[str, Any]]


@dataclass
class FitScheduler:
    """Fits models to `dataset` with `fitter`, and resumes from `cache`."""

    dataset: Dataset
    fitter: Fitter
    seed: int
    executor: JobExecutor
    cache: JobCache

    @cached_property
    def _study_key(self) -> str:
        return compute_cache_key([self.dataset.task, self.fitter], self.dataset.digest, self.seed)

    @cached_property
    def _subject_groups(self) -> list[tuple[Subject, ...]]:
        """The subjects of each of a model's jobs."""
        subjects = self.dataset.subjects
        return [subjects] if self.fitter.pools(subjects) else [(subject,) for subject in subjects]

    def build_record(self, model: Model) -> ModelRecord:
        """Return the manifest's record of `model`, with the cache key of its fit."""
        column_digests = map(self.dataset.column_digest, model.columns)
        return ModelRecord(
            family=model.family,
            parameters=[parameter.name for parameter in model.parameters],
            baseline=model.is_baseline,
            columns=list(model.columns),
            source=model.source_digest(),
            key=compute_cache_key([model], model.parameters, self._study_key, *column_digests),
        )

    def fit_models(
        self, records: Mapping[str, ModelRecord], models: Mapping[str, Model]
    ) -> tuple[dict[str, ModelRecord], FitsByModel]:
        """Return the record and the job results of every model in `records`. One not in `models` must be cached.

        Many models are first screened with fewer draws, and the leaders are fitted in full. Leaders are then refitted
        with more draws wherever Monte Carlo error could change their order. The result also has the variants that the
        search for nuisance terms fits.
        """
        records = dict(records)
        models = dict(models)
        fits: FitsByModel = {}

        def update_fits(names: Iterable[str], fitter: Fitter, pass_name: str) -> None:
            selected_records = {name: records[name] for name in names}
            for name, job_results in self._run_pass(selected_records, models, fitter, pass_name).items():
                if name not in fits or not any(result.failure for result in job_results):
                    fits[name] = job_results

        def search_nuisance_terms(fitter: Fitter, pass_name: str) -> None:
            summaries: _Summaries = {}
            while variants := self._propose_variants(fits, summaries, records, models):
                for name, variant in variants.items():
                    models[name] = variant
                    records[name] = self.build_record(variant).model_copy(update={"search": "added"})
                update_fits(variants, fitter, pass_name)

        unavailable = [name for name in records if name not in models]
        screening_fitter = self.fitter.with_fewer_draws() if len(records) > _MAX_UNSCREENED_MODELS else None
        if screening_fitter:
            update_fits(records, screening_fitter, _SCREENING_PASS)
            search_nuisance_terms(screening_fitter, _SCREENING_PASS)
            update_fits([*_select_leaders(fits, records), *unavailable], self.fitter, _FULL_PASS)
        else:
            update_fits(records, self.fitter, _FULL_PASS)
            search_nuisance_terms(self.fitter, _FULL_PASS)
        for name in unavailable:
            if name not in fits:
                fits[name] = self._restore_incomplete_fit(name, records[name])
        if precise_fitter := self.fitter.with_more_draws():
            update_fits(_select_near_ties(fits), precise_fitter, _PRECISE_PASS)
        return records, fits

    def _propose_variants(
        self, fits: FitsByModel, summaries: _Summaries, records: Mapping[str, ModelRecord], models: Mapping[str, Model]
    ) -> dict[str, Model]:
        """Return the next step's variants that are not in `records`. The learners' search precedes the baseline's."""
        families: dict[str, list[Model]] = {}
        for name in sorted(records):
            if records[name].search == "start" and name in models:
                families.setdefault(records[name].family, []).append(models[name])
        gaps = {model.name: model.gap for model in _rank_models(fits, summaries)} if families else {}

        def get_group_table(name: str) -> Columns:
            return fits[name][0].tables.get("group", {})

        for is_baseline in (False, True):
            variants = {
                variant.name: variant
                for registered in families.values()
                if registered[0].is_baseline == is_baseline
                for variant in propose_variants(gaps, models, registered, self.dataset.subjects[0], get_group_table)
                if variant.name not in records
            }
            if variants:
                return variants
        return {}

    def _read_cached_fits(self, record: ModelRecord, pass_name: str) -> list[Any]:
        """Return the cached fit of each subject group in one pass, with None where there is none."""
        keys = [_build_job_key(record, pass_name, index) for index in range(len(self._subject_groups))]
        return [_convert_columns_to_arrays(self.cache.get_result(key)) for key in keys]

    def _restore_incomplete_fit(self, name: str, record: ModelRecord) -> list[FitJobResult]:
        """Return the job results of an unavailable model that was only screened, or some of whose jobs failed."""
        full_fits = self._read_cached_fits(record, _FULL_PASS)
        screened_fits = self._read_cached_fits(record, _SCREENING_PASS)
        job_results = []
        for subjects, full_fit, screened_fit in zip(self._subject_groups, full_fits, screened_fits, strict=True):
            fit = full_fit or screened_fit
            if not fit:
                if record.failure is None:
                    raise InputError(
                        f"The cached fit of {name} is missing. Include the model in --models, or use a new directory."
                    )
                fit = JobFailure(record.failure)
            job_results.append(FitJobResult(subjects, fit, record.baseline))
        return job_results

    def _run_pass(
        self, records: Mapping[str, ModelRecord], models: Mapping[str, Model], fitter: Fitter, pass_name: str
    ) -> FitsByModel:
        """Return one pass's job results for each of `records` that is in `models` or is completely cached."""
        groups = self._subject_groups
        cached = {name: self._read_cached_fits(record, pass_name) for name, record in records.items()}
        fits = {name: group_fits for name, group_fits in cached.items() if name in models or all(group_fits)}
        pending = [(name, index) for name in fits for index, fit in enumerate(fits[name]) if fit is None]
        pending = _sort_largest_first(pending, models)
        job_count = len(fits) * len(groups)
        if pass_name != _PRECISE_PASS and len(pending) < job_count:
            log.info("Resuming: %d of %d fits are already saved.", job_count - len(pending), job_count)
        pending_by_key = {_build_job_key(records[name], pass_name, index): (name, index) for name, index in pending}
        jobs = {
            key: partial(fit_as_json, fitter, models[name], groups[index], self.seed)
            for key, (name, index) in pending_by_key.items()
        }
        job_seconds = [estimate_fit_seconds(fitter, models[name], groups[index]) for name, index in pending]
        executor = self.executor.with_cost_estimate(sum(job_seconds))
        options = {"isolate": job_count > 1, "trivial_job_count": job_seconds.count(0)}
        for key, result in self.cache.run_jobs(jobs, executor, _PROGRESS_LABELS[pass_name], **options):
            name, index = pending_by_key[key]
            fits[name][index] = result if isinstance(result, JobFailure) else _convert_columns_to_arrays(result)
        return {
            name: [FitJobResult(*job, records[name].baseline) for job in zip(groups, group_fits, strict=True)]
            for name, group_fits in fits.items()
        }


def _build_job_key(record: ModelRecord, pass_name: str, group_index: int) -> str:
    return f"{record.key}{pass_name}-{group_index}"


def _sort_largest_first(jobs: list[tuple[str, int]], models: Mapping[str, Model]) -> list[tuple[str, int]]:
    """Sort (model name, group index) pairs by decreasing parameter count, so that no core ends on a long job.

    A family's jobs stay adjacent, because its variants may share cached work.
    """
    sizes = {name: len(models[name].parameters) for name, _ in jobs}
    largest_sizes = {models[name].family: sizes[name] for name in sorted(sizes, key=sizes.__getitem__)}

    def get_priority(job: tuple[str, int]) -> tuple[int, str, int]:
        name, _ = job
        family = models[name].family
        return -largest_sizes[family], family, -sizes[name]

    return sorted(jobs, key=get_priority)


def _convert_columns_to_arrays(fit: Any) -> Any:
    """Convert the table columns of a decoded `fit`, or None, to arrays in place. Lists use far more memory."""
    for table in fit["tables"].values() if fit else ():
        for name, values in table.items():
            is_text = bool(values) and isinstance(values[0], str)
            table[name] = np.array(values, dtype=object if is_text else None)
    return fit


class _RankedModel(NamedTuple):
    name: str
    gap: float
    standard_error: float


def _rank_models(fits: FitsByModel, summaries: _Summaries | None = None) -> list[_RankedModel]:
    """Return the models that have a score, best first. `summaries` caches the rows of fits that do not change."""
    if not fits:
        return []
    summaries = {} if summaries is None else summaries
    summaries |= {name: summarise_fit(fits[name]) for name in fits if name not in summaries}
    scored = scored_models(pd.DataFrame([{"model": name, **summaries[name]} for name in sorted(fits)]))
    columns = get_ranking_columns(scored)
    return list(map(_RankedModel, scored["model"], compute_gaps(scored), scored[columns.error], strict=True))


def _select_leaders(fits: FitsByModel, records: Mapping[str, ModelRecord]) -> list[str]:
    """Return the names of the top models, the best of each family, and any that a full fit could make the best."""
    ranking = _rank_models(fits)
    best_by_family = {records[model.name].family: model.name for model in reversed(ranking)}
    return [
        model.name
        for rank, model in enumerate(ranking)
        if rank < _MAX_LEADERS or model.name in best_by_family.values() or model.gap < 3 + 4 * model.standard_error
    ]


def _select_near_ties(fits: FitsByModel) -> list[str]:
    """Return the names of the top models whose gap is within three standard errors of an adjacent model's."""
    if len(fits) < 2:
        return []
    names = []
    for better, worse in pairwise(_rank_models(fits)[:_MAX_LEADERS]):
        if worse.gap - better.gap < 3 * np.hypot(better.standard_error, worse.standard_error):
            names += [better.name, worse.name]
    return list(dict.fromkeys(names))

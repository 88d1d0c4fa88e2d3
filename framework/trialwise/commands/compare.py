"""`compare`: one table from the fits in one or more result directories."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from trialwise.commands.argument_validation import validate_command
from trialwise.core.comparator import IBIC_COLUMNS, Comparator, Fits, get_ranking_columns
from trialwise.core.settings import reject_unknown_settings
from trialwise.discovery.registry import Plugins, Registry, select_models, to_model_patterns
from trialwise.parallel.executor import JobExecutor
from trialwise.storage.manifest import RunManifest
from trialwise.storage.result_directory import get_table_path
from trialwise.storage.writers import write_result
from trialwise.util.errors import InputError, short_list, unknown
from trialwise.util.logger import log
from trialwise.workflows.cross_validation import compute_held_out_scores
from trialwise.workflows.results import Results, load

ResultSource = str | os.PathLike[str] | Results


@validate_command
def compare(
    *folders: ResultSource | list[ResultSource],
    by: str = "marginal",
    families: bool = False,
    models: Sequence[Any] = (),
    table: str = "ranking",
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: Plugins = (),
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Compare fits of identical observations, best first.

    Args:
        folders: Result directories, or the `Results` of `fit`.
        by: The comparator. `marginal` ranks as `ibic` does, and says so, if a fit has no `log_marginal_likelihood`.
        families: Give a row for each family.
        models: Compare only the models that match these patterns.
        table: Which of the comparator's tables. `marginal` and `ibic` also have `families` and `parameters`.
        out: A CSV file to write the table to.
        settings: Settings of the comparator.
        plugins: Python files or project directories that define models, tasks or other components.
        seed: Determines every random number.
        jobs: The number of cores to use. By default, all.
        scheduler: The address of a Dask scheduler, to run on a cluster.

    Returns:
        The table, best first.
    """
    registry = Registry(plugins, models)
    executor = JobExecutor(jobs, scheduler)
    patterns = to_model_patterns(models)
    tables = compute_comparison(registry, folders, by, families, patterns, table, out, settings or {}, seed, executor)
    return tables[table]


def compute_comparison(
    registry: Registry,
    folders: Sequence[ResultSource | list[ResultSource]],
    by: str,
    families: bool,
    models: Sequence[str],
    table: str,
    out: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    seed: int,
    executor: JobExecutor,
) -> dict[str, pd.DataFrame]:
    """Return all tables of the comparator `by`, and write the one named `table` to `out`. See `compare`."""
    comparator: Comparator = registry.get("comparators", by).configured(settings)
    reject_unknown_settings(settings, [comparator.settings])
    studies = [load(source) for item in folders for source in (item if isinstance(item, list) else [item])]
    studies = list({study.path.resolve() if study.path else id(study): study for study in studies}.values())
    if not studies:
        raise InputError("Name at least one result directory.")
    if empty := [study for study in studies if not len(study.models)]:
        raise InputError(f"{_describe_study(empty[0])} holds no fit, so there is nothing to compare.")
    for other in studies[1:]:
        pair_name = f"{_describe_study(studies[0])} and {_describe_study(other)}"
        require_comparable(studies[0].manifest, other.manifest, pair_name, comparator)
    labels = _assign_labels(studies, models)
    pairs = list(zip(studies, labels, strict=True))
    ranking = _concatenate_labelled([study.models for study in studies], labels)
    evidence = _concatenate_labelled([study.evidence for study in studies], labels)
    ranking["setting_note"] = ranking["model"].map(_build_setting_notes(pairs))
    if ranking["score"].isna().all():
        raise InputError(
            "Every one of these fits failed, so there is nothing to compare. See `problems` in models.csv."
        )
    for model in ranking.loc[ranking["score"].isna(), "model"]:
        log.warning("%s failed to fit, and takes no part in the comparison.", model)
    if by in ("marginal", "bms") and get_ranking_columns(ranking) == IBIC_COLUMNS:
        log.info("Using ibic's score, because not every fit has a log_marginal_likelihood.")
    parameters = {
        label: study.manifest.models[name].parameters
        for study, study_labels in pairs
        for name, label in study_labels.items()
    }
    held_out = None
    if comparator.folds:
        held_out_tables = [
            compute_held_out_scores(study, study_labels, registry, comparator.folds, seed, executor, families)
            for study, study_labels in pairs
            if study_labels
        ]
        held_out = _concatenate_labelled(held_out_tables, [study_labels for study_labels in labels if study_labels])
    fits = Fits(ranking, evidence, parameters, seed, held_out)
    tables = {"ranking": comparator.compare(fits, families), **comparator.further(fits)}
    if table not in tables:
        raise unknown(f"table of {by}:", table, tables)
    inputs = [get_table_path(study.path, name) for study in studies if study.path for name in study.tables]
    write_result(out, tables[table], "model,family,|family,(model|parameter|n_models),", inputs)
    return tables


def _describe_study(study: Results) -> str:
    return str(study.path or "the unsaved fit")


def require_comparable(first: RunManifest, second: RunManifest, pair_name: str, comparator: Comparator) -> None:
    """Raise `InputError` if `comparator` cannot compare two fits. The message refers to them as `pair_name`."""
    if difference := _describe_data_difference(first, second):
        raise InputError(
            f"{pair_name} did not score the same observations: {difference}. Fit all models to the same data."
        )
    if first.fitter != second.fitter and not comparator.mixes_fitters:
        raise InputError(
            f"{pair_name} have different fitters ({first.fitter} and {second.fitter}), whose evidence is "
            "not comparable. Fit both with one --fitter, or compare --by held-out."
        )


def _describe_data_difference(first: RunManifest, second: RunManifest) -> str | None:
    """Return the first difference between the observations that two fits scored, or None if there is none."""
    if first.task != second.task:
        return f"one is of the task {first.task} and the other of {second.task}"
    if sorted(first.data.outcome_spec.names) != sorted(second.data.outcome_spec.names):
        return f"one scored {first.data.outcome_spec}, and the other {second.data.outcome_spec}"
    left = first.data.observations
    right = second.data.observations
    if unshared_ids := [subject for subject in (*left, *right) if (subject in left) != (subject in right)]:
        return f"the subjects {short_list(unshared_ids)} are in only one of them"
    for subject, record in left.items():
        other_count = right[subject].count
        if record.count != other_count:
            return f"subject {subject} has {record.count} scored observations in one and {other_count} in the other"
    if changed_ids := [subject for subject in left if left[subject] != right[subject]]:
        return f"the subjects {short_list(changed_ids)} have as many observations in both, but different ones"
    return None


def _assign_labels(studies: Sequence[Results], patterns: Sequence[str]) -> list[dict[str, str]]:
    """Return, for each study, the label of each model that matches `patterns`, by model name.

    Different fits with the same name are labelled with their directory. Identical fits are included once.
    """
    listed = pd.concat([study.models[["model", "family"]] for study in studies]).rename(columns={"model": "name"})
    selected_names = {row.name for row in select_models(list(listed.itertuples()), patterns or ["*"])}
    study_indices: dict[str, dict[str, int]] = {}  # By model name and cache key.
    for index, study in enumerate(studies):
        for name, record in study.manifest.models.items():
            study_indices.setdefault(name, {}).setdefault(record.key, index)
    labels: list[dict[str, str]] = [{} for _ in studies]
    for name in sorted(selected_names):
        is_unique = len(study_indices[name]) == 1
        for index in study_indices[name].values():
            labels[index][name] = name if is_unique else f"{name} [{studies[index].path or index + 1}]"
    return labels


def _build_setting_notes(pairs: Sequence[tuple[Results, Mapping[str, str]]]) -> dict[str, str]:
    """Return, by model label, the values of the settings that differ between the (study, labels) `pairs`."""
    all_settings = [study.manifest.settings for study, _ in pairs]
    notes: dict[str, str] = {}
    for study, labels in pairs:
        settings = study.manifest.settings
        differing_keys = [key for key in sorted(settings) if _has_distinct_values(key, all_settings)]
        notes |= dict.fromkeys(labels.values(), "".join(f" [{key}={settings[key]}]" for key in differing_keys))
    return notes


def _has_distinct_values(key: str, all_settings: Sequence[Mapping[str, Any]]) -> bool:
    values = [settings[key] for settings in all_settings if key in settings]
    return any(value != values[0] for value in values)


def _concatenate_labelled(tables: Sequence[pd.DataFrame], labels: Sequence[Mapping[str, str]]) -> pd.DataFrame:
    """Concatenate `tables` with each model name replaced by its label. Drop the rows of models with no label."""
    renamed = [table.assign(model=table["model"].map(label)) for table, label in zip(tables, labels, strict=True)]
    return pd.concat([table.dropna(subset="model") for table in renamed], ignore_index=True)

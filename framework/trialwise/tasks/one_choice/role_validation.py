"""The usual names of the `one-choice` columns, and the tests of their values."""

import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from trialwise.ingestion.column_decoding import RT_ROLE, build_timeout_role, check_not_total
from trialwise.ingestion.roles import Misfit, Role, count_distinct, factorize_columns, factorize_keys
from trialwise.ingestion.table import Labels, Table
from trialwise.tasks.one_choice.label_decoding import split_offer
from trialwise.util.arrays import Array, starts
from trialwise.util.errors import InputError

_RESPONSE_OR_OUTCOME = re.compile("prob|reward|outcome|pay|value|mag|point|chos|choice|resp|key", re.I)


def _compute_independence_p(strata: Array, first: Array, second: Array) -> float:
    """Return the p value of Pearson's chi-square test that `first` and `second` are independent within `strata`."""
    from scipy.special import chdtrc

    keys = (
        strata,
        factorize_keys(strata, first),
        factorize_keys(strata, second),
        factorize_keys(strata, first, second),
    )
    total, first_count, second_count, joint_count = (np.bincount(key)[key] for key in keys)
    statistic = np.sum((joint_count * total / (first_count * second_count) - 1) * (1 - 1 / total))
    degrees = np.sum((count_distinct(strata, first) - 1) * (count_distinct(strata, second) - 1))
    return float(chdtrc(degrees, max(statistic, 0))) if degrees else 1.0


def _contains_choices(table: Table, parts: Sequence[Labels]) -> bool:
    """Return whether nearly every choice is one of its row's `parts`."""
    choices = table.labels("choice")
    is_offered = np.any([part.recode(choices.values).codes == choices.codes for part in parts], axis=0)
    return len(parts) > 1 and bool(np.sum(is_offered & (choices.codes >= 0)) > 0.95 * np.sum(choices.codes >= 0))


def _select_choice_rows(table: Table) -> Table:
    return table.take(table.labels("choice").codes >= 0) if "choice" in table else table


def _check_cue(table: Table, name: str) -> Misfit | None:
    """Fail a cue that the choice or the reward determines. One with its own options or outcomes is valid."""
    table = _select_choice_rows(table)
    cues = factorize_columns(table, name)
    for events in (("choice",), ("reward",), ("choice", "reward")) if cues.any() else ():
        codes = factorize_columns(table, *events)
        is_function = count_distinct(codes, cues).max() == 1 and 4 * codes.max() < len(table)
        if is_function and np.mean(count_distinct(cues, codes)[cues] == 1) > 0.1:
            return Misfit(f"it is determined by the {' and the '.join(events)}")
    return None


def _check_cue_guess(table: Table, name: str) -> Misfit | None:
    """Require evidence that the choices or outcomes depend on the cue."""
    table = _select_choice_rows(table)
    sessions = factorize_columns(table, "subject", "session")
    cues = factorize_columns(table, name)
    cue_count = count_distinct(sessions, cues).sum()
    if not len(table) or 2 * cue_count > len(table) or cue_count == sessions.max() + 1:
        return Misfit("its values are constant, or hardly ever recur")
    choices = pd.Series(factorize_columns(table, "choice"))
    parts = split_offer(table, name)
    if "choice" in table and _contains_choices(table, parts) and count_distinct(choices.to_numpy(), cues).min() > 2:
        return Misfit(f"it lists the options on offer (for that, give --column offer={table.title(name)})", True)
    rewards = pd.Series(table.labels("reward" if "reward" in table else "reward1").codes)
    p_value = _compute_independence_p(sessions, cues, factorize_keys(choices, rewards > rewards.mean()))
    # Where the previous trial's choice differs from the last one for this cue, which is repeated?
    follows_cue, follows_trial = (choices == choices.groupby(keys).shift() for keys in ([sessions, cues], sessions))
    differences = (follows_cue.astype(int) - follows_trial)[pd.Index(factorize_keys(sessions, cues)).duplicated()]
    z_score = differences.sum() / max(differences.abs().sum(), 1) ** 0.5
    if p_value < 0.001 or z_score > 3.1 or "choice" not in table:
        return None
    is_markup = table.names(name).text()[0].startswith("<")
    return Misfit("neither the choices nor the outcomes clearly depend on it", z_score > -2 and not is_markup)


def _check_loss(table: Table, name: str) -> Misfit | None:
    flags = table.flags(name)
    if flags is not None and flags.any() and "reward" in table:
        rewards = table.numbers("reward", strict=False)
        if (flags == (rewards == 0))[~np.isnan(rewards)].all():
            return Misfit("it only flags the trials with no reward")
    return check_not_total(table, name)


def _check_option_labels(table: Table, name: str) -> Misfit | None:
    is_valid = "choice" in table and not table.labels(name).without(*table.labels("choice").values).values
    return None if is_valid else Misfit("it holds values that are not options")


def _check_offer(table: Table, name: str) -> Misfit | None:
    is_valid = "choice" in table and _contains_choices(table, split_offer(table, name))
    return None if is_valid else Misfit("its codes do not contain the choices")


def _check_choice_guess(table: Table, name: str) -> Misfit | None:
    return Misfit("it is mostly blank") if np.mean(table.labels(name).codes < 0) > 0.75 else None


COLUMN_ROLES = {
    "choice": Role(("keypressed", "deck", "chosenoption", r".*\.keys"), guess_test=_check_choice_guess),
    "reward": Role(("outcome", "gain", "payoff", "points"), check_not_total),
    "loss": Role((), _check_loss),
    "cue": Role(("stimulus", "stim", "pair"), _check_cue, _check_cue_guess),
    "offer": Role((), _check_offer),
    "better": Role(("betteroption", "bestoption", "correctoption", "correctchoice"), guess_test=_check_option_labels),
    "rt": RT_ROLE,
    "timeout": build_timeout_role("choice", "rt", ["cue"]),
}


def reject_unused_offers(table: Table, titles: Sequence[str]) -> None:
    """Raise `InputError` if one of the unused `titles`, or a pair of them, gives the options on offer."""
    table = _select_choice_rows(table)
    titles = [t for t in titles if not _RESPONSE_OR_OUTCOME.search(t) and 1 < len(set(table.cells(t))) <= 200][:30]
    labels = {title: table.labels(title) for title in titles}
    candidates = {f"--column 'offer={title}'": (split_offer(table, title), [title]) for title in titles}
    for first, second in combinations(titles, 2):
        if set(labels[first].values) & set(labels[second].values):
            candidates[f"--column 'option1={first}' --column 'option2={second}'"] = (
                [labels[first], labels[second]],
                [first, second],
            )
    for remedy, (parts, sources) in candidates.items():
        if _determines_offers(table, parts, factorize_columns(table, *sources)):
            raise InputError(
                f"The unused column {' with '.join(map(repr, sources))} appears to give the options on offer. Give "
                f"{remedy}, or --column 'cue={sources[0]}' if its values are only the names of sets of options. "
                "If all options were always on offer, give --column offer="
            )


def _determines_offers(table: Table, parts: Sequence[Labels], contexts: Array) -> bool:
    """Return whether `contexts`, whose components are `parts`, restrict the choices or place options on the sides."""
    choices = factorize_columns(table, "choice")
    option_count = choices.max() + 1
    has_distinct_parts = len(parts) > 1 and np.mean(parts[0].recode(parts[1].values).codes == parts[1].codes) < 0.01
    if has_distinct_parts and option_count > len(parts) and _contains_choices(table, parts):
        return True
    # An experimenter interleaves offers. A column that derives from the choices repeats as they do.
    is_interleaved = np.mean(~starts(contexts)) < np.sum((np.bincount(contexts) / len(table)) ** 2) + 0.05
    chosen_counts = count_distinct(contexts, choices)[contexts]
    restricts = np.mean((chosen_counts > 1) & (chosen_counts < option_count)) > 0.9
    has_sides = has_distinct_parts and option_count == len(parts) and not {*parts[0].values}.isdisjoint(parts[1].values)
    subjects = factorize_columns(table, "subject")
    return bool(
        is_interleaved and (restricts or has_sides) and _compute_independence_p(subjects, contexts, choices) < 1e-4
    )

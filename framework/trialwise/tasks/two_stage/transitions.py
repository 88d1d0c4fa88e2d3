"""Inference and validation of which state is S1, and of the probability of the common transition."""

import numpy as np

from trialwise.ingestion.table import Labels, Table
from trialwise.util.arrays import Array, Columns, runs, starts
from trialwise.util.errors import InputError, short_list

_STANDARD_PROBABILITIES = (0.7, 0.8)
_ORIENTATION_ALPHA = 0.01  # A subject's orientation overrides the pooled one below this one-sided binomial p.
_CONTRADICTION_ALPHA = 1e-4
_MIN_ODDS = 1000  # Against a false alarm anywhere in a study.
_COMMON_LABELS = {"common", "c", "frequent", "high"}


def orient_states(subjects: Array, action1: Array, state: Labels, notes: list[str]) -> Array:
    """Recode states so that 0 is the one that R (action 1) leads to more often."""
    from scipy.special import bdtr

    seen = (action1 >= 0) & (state.codes >= 0)
    first = starts(subjects)
    subject_indices = np.cumsum(first) - 1
    total = np.bincount(subject_indices, seen).astype(int)
    as_coded = np.bincount(subject_indices, seen & (state.codes != action1)).astype(int)
    pooled = bool(2 * as_coded.sum() < total.sum())
    agreeing = total - as_coded if pooled else as_coded
    flip = np.full(len(total), pooled)
    names = [*state.as_typed, "the other state", "the other state"]
    note = f"state: R commonly leads to {names[pooled]}, which is S1."
    if (bdtr(agreeing, total, 0.5) < _ORIENTATION_ALPHA).any():
        flip ^= 2 * agreeing < total
        note += f" It is the other way round for subjects {short_list(subjects[first][flip != pooled], 20)}."
    notes.append(note)
    return np.where(state.codes < 0, -1, state.codes ^ flip[subject_indices])


def resolve_common_probability(
    action1: Array, state: Array, stated: float | None, check: bool, notes: list[str]
) -> float:
    """Return `stated`, or infer the common transition probability if it is None.

    If `check` is set, raise `InputError` when the transitions contradict `stated`.
    """
    seen = (action1 >= 0) & (state >= 0)
    common = int((state != action1)[seen].sum())
    total = int(seen.sum())
    observed = f"{common} of {total} transitions ({common / max(total, 1):.1%}) are common"
    if stated is not None:
        low, high = _compute_clopper_pearson_interval(common, total, _CONTRADICTION_ALPHA)
        if check and not low <= stated <= high:
            raise InputError(
                f"common_probability is set to {stated}, but {observed}. Correct the setting or the state column, "
                "or keep both with --set check_transitions=false."
            )
        notes.append(f"Common transition probability: {stated}, as set; {observed}.")
        return stated
    low, high = _compute_clopper_pearson_interval(common, total, 0.01)
    candidates = [value for value in _STANDARD_PROBABILITIES if low <= value <= high]
    if len(candidates) > 1 or (candidates and low <= 0.5):
        raise InputError(
            f"There are too few trials to infer the transition probability: {observed}. "
            "Give it with --set common_probability=0.7 (the human task) or 0.8 (the rats')."
        )
    if not candidates and (low <= 0.5 or common < 0.57 * total):
        raise InputError(
            f"The transitions are near 50%: {observed}. The state column may hold something else (like common/rare), "
            "or action1 may be the side of the screen and not the option; name the right ones with --column. "
            "If the task did use such transitions, give --set common_probability=VALUE."
        )
    value = candidates[0] if candidates else common / total
    notes.append(f"Common transition probability: {value:.4g}, inferred as {observed}.")
    return value


def _compute_clopper_pearson_interval(successes: int, total: int, alpha: float) -> tuple[float, float]:
    """Return the Clopper-Pearson interval for `successes` out of `total`, with coverage 1 - `alpha`."""
    from scipy.special import betaincinv  # Far quicker to import than scipy.stats.binomtest.

    low = betaincinv(successes, total - successes + 1, alpha / 2) if successes else 0.0
    high = betaincinv(successes + 1, total - successes, 1 - alpha / 2) if successes < total else 1.0
    return float(low), float(high)


def orient_segments(
    table: Table, order: Columns, segment_ids: Array, action1: Array, state: Array, check: bool, notes: list[str]
) -> Array:
    """Return `state`, swapped in the `segment_ids` with the opposite mapping. If `check`, reject any other change."""
    signs = np.where((action1 >= 0) & (state >= 0), np.where(state == action1, 1, -1), 0)
    # The autocorrelation of the signs estimates (2p - 1)^2, for a common probability p, under either mapping.
    observed = signs[signs != 0]
    agreement = (
        np.mean([np.mean(observed[lag:] * observed[:-lag]) for lag in range(1, 16)]) if len(observed) > 40 else 0
    )
    bias = min(max(agreement, 0) ** 0.5, 0.8)
    weight = np.log((1 + bias) / (1 - bias)) * (
        bias > 0.16
    )  # One trial's log likelihood ratio for the opposite mapping.
    totals = np.bincount(segment_ids, signs) * weight
    is_swapped = (totals[segment_ids] > 0) & (totals.max() > np.log(_MIN_ODDS * len(totals)))
    if is_swapped.any():
        locations = short_list(
            (_describe_row(order, row) for row in np.flatnonzero(starts(segment_ids) & is_swapped).tolist()), 12
        )
        notes.append(f"state: the actions lead to the other states in {locations}, where S1 is the other one.")
    signs = np.where(is_swapped, -signs, signs)
    if check:
        _reject_unequal_probabilities(order["subject"], signs)
        _reject_reversal(table, order, segment_ids, signs * weight)
    return np.where(is_swapped & (state >= 0), 1 - state, state)


def _reject_unequal_probabilities(subjects: Array, signs: Array) -> None:
    """Raise `InputError` if the proportion of common transitions differs between subjects, by a chi-square test."""
    from scipy.special import chdtrc

    indices = starts(subjects).cumsum() - 1
    counts = np.maximum(np.bincount(indices, signs != 0), 1)
    proportions = np.bincount(indices, signs < 0) / counts
    pooled = np.average(proportions, weights=counts)
    z_scores = (proportions - pooled) * np.sqrt(counts / max(pooled * (1 - pooled), 1e-9))
    is_low = z_scores < -2
    if is_low.sum() > 1 and chdtrc(len(counts) - 1, np.sum(z_scores**2)) < 0.1 / _MIN_ODDS:
        raise InputError(
            f"The transition probability differs between subjects: {proportions[is_low].mean():.0%} of transitions are "
            f"common for {short_list(subjects[starts(subjects)][is_low], 12)}, and {proportions[~is_low].mean():.0%} "
            "for the rest. Fit each group separately, with --keep or --drop and --set common_probability. If each "
            "session or block has its own mapping, give --set reset_each. To use one probability regardless, give "
            "--set check_transitions=false."
        )


def _reject_reversal(table: Table, order: Columns, segment_ids: Array, log_ratios: Array) -> None:
    """Raise `InputError` if the `log_ratios` favour the opposite mapping in a session, a block or any run of trials."""
    blocks = starts(*(order[name] for name in ("subject", "session", "block") if name in order)).cumsum() - 1
    totals = np.bincount(blocks, log_ratios)
    rows = [int(np.argmax(blocks == totals.argmax()))] if totals.max() > np.log(_MIN_ODDS * len(totals)) else []
    for span in runs(segment_ids):
        cumulative = np.cumsum(np.append(0, log_ratios[span]))
        rises = cumulative - np.minimum.accumulate(cumulative)
        if rises.max() > np.log(_MIN_ODDS * len(table)):
            stop = int(rises.argmax())
            start = int(cumulative[: stop + 1].argmin())
            rows.append(min(span.start + (start if start > (stop - start) / 10 else stop), span.stop - 1))
    for row in rows:
        trial = order["trial"][row] if "trial" in order else row - np.argmax(blocks == blocks[row]) + 1
        raise table.error(
            row,
            f"the transitions reverse in {_describe_row(order, row)}, around trial {trial:g}, and the models assume "
            "one mapping. If each session or block has its own, give --set reset_each=session or block. To continue "
            "regardless, give --set check_transitions=false.",
        )


def _describe_row(order: Columns, row: int) -> str:
    block = f", block {order['block'][row]:g}" if "block" in order else ""
    return f"subject {order['subject'][row]}, session {order['session'][row]}{block}"


def validate_transition_column(table: Table, order: Columns, action1: Array, state: Array, notes: list[str]) -> None:
    """Raise `InputError` if the column `transition` contradicts `action1` and `state`."""
    if "transition" not in table:
        return
    labels = table.labels("transition").only((action1 >= 0) & (state >= 0))
    title = table.title("transition")
    if len(labels.values) > 2 or labels.counts.sum() < 2:
        notes.append(f"{title} is not checked, as it does not have two values.")
        return
    common = max(
        range(len(labels.values)), key=lambda code: (labels.values[code] in _COMMON_LABELS, labels.counts[code])
    )
    differs = (labels.codes >= 0) & ((labels.codes == common) != (state != action1))
    table.refuse(
        differs,
        f"{title!r} contradicts the first action and the state in {differs.sum()} rows, from here in "
        f"{_describe_row(order, int(differs.argmax()))}. Check their coding, or ignore it with --column transition=",
    )
    notes.append(f"{title} agrees with the first actions and the states.")

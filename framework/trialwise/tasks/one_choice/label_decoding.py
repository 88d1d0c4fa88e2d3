"""Decoding of choices, the options on offer and outcomes."""

import re
from collections.abc import Sequence
from itertools import count, takewhile, zip_longest
from typing import Any

import numpy as np
import pandas as pd

from trialwise.ingestion.column_decoding import (
    find_label_components,
    find_timeouts,
    read_amounts,
    reject_blank_rewards,
    remove_miss_codes,
)
from trialwise.ingestion.roles import factorize_keys
from trialwise.ingestion.table import MISS_CODES, Labels, Table, as_label, is_number, sort_labels
from trialwise.tasks.one_choice.trials import compute_net_outcomes, split_option_columns
from trialwise.util.arrays import Array, Columns, runs
from trialwise.util.errors import InputError, short_list

MAX_OPTIONS = 64
_SIDES = ("left right", "l r", "top bottom", "left middle right", "left center right", "left centre right")
_GO = ("go", "press", "pressed", "respond", "approach")
_NO_GO = ("nogo", "no-go", "no_go", "no go", "wait", "withhold", "hold", "no press", "nopress", "no_press")
_NO_RESPONSE = ("null", "none", "no response", "no_response", "noresponse")


def list_numbered_columns(table: Table, stem: str) -> list[str]:
    """Return the consecutive columns of `table` that are named `stem` with a number, such as `option1`, `option2`."""
    return list(takewhile(table.__contains__, (f"{stem}{number}" for number in count(1))))


def split_offer(table: Table, name: str) -> list[Labels]:
    """Split codes such as `70_30`, `A vs B` or `AB` in the column `name` into one `Labels` for each position."""
    codes = table.names(name)
    tokens = [re.findall(r"(?<![\w.])(?!vs\b)[\w.]+", code.replace("_", " ")) for code in codes.values]
    tokens = [[*parts[0]] if len(parts) == 1 and len(parts[0]) <= 3 else parts[:8] for parts in tokens]
    positions = [list(map(as_label, position)) for position in zip_longest(*tokens)]
    return [Labels(codes.codes, labels).recode(sort_labels(set(labels) - {""})) for labels in positions]


def decode_choices(table: Table, subjects: Array, settings: Any, notes: list[str]) -> tuple[Labels, Array | None]:
    """Return the choices, and the option at each position of each row if columns give them. In both, -1 is none."""
    options = list(dict.fromkeys(as_label(option) or option.casefold() for option in settings.options))
    missed = [label for label in map(as_label, settings.missed) if label not in options]
    choices = table.labels("choice", options).without(*missed)
    choices = choices.only(~find_timeouts(table, "timeout", "rt", choices, notes))
    offers = (
        split_offer(table, "offer")
        if "offer" in table
        else [*map(table.labels, list_numbered_columns(table, "option"))]
    )
    offers = [labels.without(*missed, *{"none"} - {*options}) for labels in offers]
    offered_labels = {value for labels in offers for value in labels.values}
    if len(offers) == 1 or (settings.sides and len(settings.sides) != len(offers)):
        raise InputError(
            f"There are {len(offers)} positions on offer, and there must be at least two, one for each of the setting "
            "sides. Name them with --column option1=NAME --column option2=NAME, or --column offer=NAME."
        )
    if max(len(choices.values), len(offered_labels), len(options)) > MAX_OPTIONS:
        raise InputError(
            f"There are over {MAX_OPTIONS} options, which is the limit. If {table.title('choice')!r} is the wrong "
            "column, name the right one with --column choice=NAME."
        )
    if offers:
        choices = _convert_sides(table, choices, offers, settings.sides, notes)
    if options or offers:
        choices = choices.without(*set(MISS_CODES) - {*options, *offered_labels})
    else:
        outcomes = table.labels("reward" if "reward" in table else "reward1").codes
        _reject_mixed_codings(table, choices, subjects)
        choices = remove_miss_codes(table, "choice", choices, outcomes, False, notes)
        _reject_doubtful_labels(table, choices, subjects, outcomes, bool(settings.missed))
    # Of two options, go is the second.
    labels = sort_labels(offered_labels or set(choices.values))
    options = options or sorted(
        labels, key=lambda label: ((label in _GO) - (label in _NO_GO + _NO_RESPONSE)) * (len(labels) == 2)
    )
    for column in (choices, *offers):
        for stray in column.without(*options).values:
            raise table.error(
                column.first(stray),
                f"{stray!r} is none of the options ({short_list(options, 12)}). Correct it, or if it marks a miss, "
                f"give --set missed={stray}.",
            )
    if len(options) < 2:
        raise InputError(
            f"The column {table.title('choice')!r} holds {short_list(options) or 'nothing'}, and there must be two "
            "options. List them with --set options=A,B. If no response is a choice, list it too: options=null,space."
        )
    choices = choices.recode(options)
    if not offers:
        return choices, None
    offered = np.column_stack([labels.recode(options).codes for labels in offers])
    match_counts = np.where(choices.codes < 0, 1, (offered == choices.codes[:, None]).sum(axis=1))
    table.refuse(match_counts == 0, "the choice is not on offer. If it is a side, list the sides with --set sides=A,B.")
    table.refuse(match_counts > 1, "the same option is on offer twice. Drop such rows with --drop.")
    return choices, offered


def _convert_sides(
    table: Table, choices: Labels, offers: list[Labels], sides: Sequence[str], notes: list[str]
) -> Labels:
    """Return the chosen options if `choices` are positions in `offers`, and otherwise `choices` unchanged."""
    labels = sort_labels({value for offer in offers for value in offer.values})
    offered = np.column_stack([offer.recode(labels).codes for offer in offers])
    responses = choices.without(*MISS_CODES)
    is_named = (offered == choices.recode(labels).codes[:, None]).any(axis=1) & (choices.recode(labels).codes >= 0)
    if not sides and np.sum(is_named[responses.codes >= 0]) >= 0.95 * np.sum(responses.codes >= 0):
        return choices
    usual = [[str(index + 1) for index in range(len(offers))], *map(str.split, _SIDES)]
    sides = list(map(as_label, sides)) or next(
        (s for s in usual if {*s} == {*responses.values} and len(s) == len(offers)), []
    )
    if not sides and len(responses.values) > len(offers):
        return choices
    if not sides or responses.without(*sides).values:
        raise InputError(
            f"{table.title('choice')!r} holds {short_list(choices.values)}, but the options on offer are "
            f"{short_list(labels)}. If it holds sides or keys, list them in the order of the offer: --set sides=A,B."
        )
    positions = choices.recode(sides).codes
    codes = np.where(positions < 0, -1, offered[np.arange(len(table)), positions])
    table.refuse((positions >= 0) & (codes < 0), "there is no option on the side that was chosen.")
    notes.append(f"The choices are sides: {', '.join(f'{side} is option{i}' for i, side in enumerate(sides, 1))}.")
    return Labels(codes, labels)


def _reject_mixed_codings(table: Table, choices: Labels, subjects: Array) -> None:
    """Raise `InputError` if subjects use overlapping sets of labels, such as 0/1 for some and 1/2 for others."""
    if len(choices.values) < 3:
        return
    subject_indices = factorize_keys(subjects)
    counts = np.zeros((subject_indices.max() + 1, len(choices.values) + 1))
    np.add.at(counts, (subject_indices, choices.codes), 1)
    counts = counts[:, :-1]
    is_frequent = counts >= np.maximum(0.1 * counts.sum(axis=1, keepdims=True), 10)
    components = find_label_components(choices, subject_indices)
    # Disjoint sets of labels are valid: each is the offer of its own subjects.
    is_exclusive = (counts.T @ counts == 0) & (components == components[:, None])
    for pair in np.argwhere(is_exclusive & np.outer(is_frequent.any(axis=0), is_frequent.any(axis=0))):
        examples = (
            f"{choices.values[i]} (subject {subjects[np.argmax(subject_indices == is_frequent[:, i].argmax())]})"
            for i in pair
        )
        raise InputError(
            f"No subject chooses both {' and '.join(examples)}, as if {table.title('choice')!r} were coded in two "
            f"ways. Code them alike, or if all were on offer to everyone, give "
            f"--set options={','.join(choices.values)}."
        )


def _reject_doubtful_labels(table: Table, choices: Labels, subjects: Array, outcomes: Array, has_missed: bool) -> None:
    """Raise `InputError` on a rare label that may be a typing error, and on frequent blanks that may be a choice."""
    remedy = f"list all the options with --set options={','.join(choices.values)}"
    for index in np.flatnonzero(choices.counts < 0.03 * np.median(choices.counts)) if choices.values[2:] else ():
        label = choices.values[index]
        rows = (choices.codes == index) & (outcomes >= 0)
        if len(set(subjects[rows])) < 2 or len(set(map(is_number, choices.values))) > 1:
            problem = f"the choice {label!r} hardly ever occurs. Correct it, or give --set missed={label}, or {remedy}."
            raise table.error(choices.first(label), problem)
    is_blank = (table.labels("choice").codes < 0) & (outcomes >= 0)
    if not has_missed and is_blank.mean() > 0.2 and np.ptp(outcomes[is_blank]) > 0:
        problem = f"{is_blank.sum()} trials have no {table.title('choice')!r}, but have varying outcomes."
        table.refuse(is_blank, f"{problem} If they are misses, give --set missed=null. Otherwise {remedy},null.")


def infer_offers_by_context(choices: Labels, contexts: dict[str, Array], notes: list[str]) -> Array | None:
    """Return a row-by-option mask of the offers, if the options form sets that never share one of the `contexts`."""
    for name, context in contexts.items() if len(choices.values) >= 4 else ():
        components = find_label_components(choices, context)
        if (
            components.any()
            and np.bincount(components).min() > 1
            and np.bincount(components, choices.counts).min() >= 20
        ):
            offers = np.zeros(context.max() + 1, dtype=int)
            offers[context[choices.codes >= 0]] = components[choices.codes[choices.codes >= 0]]
            listing = "; ".join(
                short_list(np.array(choices.values)[components == i]) for i in np.unique(components)[:6]
            )
            notes.append(f"Each {name} has options of its own, and only those are taken to be on offer: {listing}.")
            return (components == offers[context, None]).astype(np.int8)
    return None


def decode_outcomes(
    table: Table, order: Columns, choices: Labels, offered: Array | None, settings: Any, notes: list[str]
) -> Columns:
    """Return `reward`, any `loss` as a magnitude, and with full feedback the `shown_` outcome of each option."""
    has_choice = choices.codes >= 0
    offered = np.tile(np.arange(len(choices.values)), (len(table), 1)) if offered is None else offered
    is_chosen = offered == choices.codes[:, None]
    numbered = list_numbered_columns(table, "reward")
    if numbered and len(numbered) != offered.shape[1]:
        raise InputError(
            f"There are {offered.shape[1]} options on offer, but outcomes in {short_list(map(table.title, numbered))}. "
            "If those were not shown to the subjects, ignore them with --column reward1="
        )
    columns = {"reward": _read_rewards(table, "reward", has_choice, settings)} if "reward" in table else {}
    by_position = None
    if numbered:
        by_position = np.column_stack([_read_rewards(table, name, has_choice, settings) for name in numbered])
        chosen_rewards = by_position[np.arange(len(table)), is_chosen.argmax(axis=1)]
        differs = np.abs(columns.setdefault("reward", chosen_rewards) - chosen_rewards) > 1e-9
        table.refuse(differs, f"the reward is not the chosen option's, in {short_list(numbered)}.")
    if "loss" in table:
        loss = np.abs(read_amounts(table, "loss", has_choice, settings.missed))
        table.refuse(
            (columns["reward"] < 0) & (loss > 0),
            f"the reward is negative, and {table.title('loss')!r} would be taken from it as well. If the reward "
            "includes the loss, ignore that column with --column loss=",
        )
        columns["reward"] = np.where(np.isnan(columns["reward"]) & (loss > 0), 0, columns["reward"])
        columns["loss"] = np.where(np.isnan(columns["reward"]), np.nan, np.nan_to_num(loss))
    elif "reward" in table:
        reject_blank_rewards(table, order["subject"], has_choice, table.labels("reward").only(has_choice))
    if not numbered and "reward_other" in table:
        table.refuse(
            has_choice & ((offered >= 0).sum(axis=1) > 2), "reward_other needs two options on offer. Use reward1..."
        )
        other_rewards = _read_rewards(table, "reward_other", has_choice, settings)
        by_position = np.where(is_chosen, columns["reward"][:, None], other_rewards[:, None])
    if by_position is None:
        return columns
    shown = np.full((len(table), len(choices.values) + 1), np.nan)  # The last column receives the empty positions.
    np.put_along_axis(shown, offered, by_position, axis=1)
    notes.append("The outcomes of the other options on offer are taken to have been shown too.")
    return columns | split_option_columns("shown", shown[:, :-1])


def _read_rewards(table: Table, name: str, has_choice: Array, settings: Any) -> Array:
    labels = table.labels(name).only(has_choice).without(*map(as_label, settings.missed))
    if settings.rewarded is None:
        for word in (value for value in labels.without(*MISS_CODES).values if not is_number(value)):
            raise table.error(
                labels.first(word),
                f"{word!r} in the column {table.title(name)!r} is not a number. Correct it, or if rewards are "
                "words, name the one that pays with --set rewarded=WORD.",
            )
        return read_amounts(table, name, has_choice, settings.missed)
    for code in MISS_CODES[:-1]:
        labels = labels.without(code) if code in labels.values and labels.values[2:] else labels
    if len(labels.values) > 2 or as_label(settings.rewarded) not in labels.values:
        raise InputError(
            f"Setting rewarded={settings.rewarded}: the column {table.title(name)!r} must hold that and one other "
            f"value, and it holds {short_list(labels.values)}."
        )
    return np.where(labels.codes < 0, np.nan, labels.codes == labels.values.index(as_label(settings.rewarded)))


def reject_mixed_units(subjects: Array, columns: Columns) -> None:
    """Raise `InputError` if some subjects' outcomes have another unit or coding, such as cents among points."""
    net = compute_net_outcomes(columns)
    outcomes = {subjects[span.start]: np.sort(pd.unique(net[span][~np.isnan(net[span])])) for span in runs(subjects)}
    outcomes = {id: values for id, values in outcomes.items() if len(values) > 1}
    reference = min(outcomes, key=lambda id: np.abs(outcomes[id]).max(), default=None)
    is_binary = all(len(values) == 2 for values in outcomes.values()) and len(net) > 20 * len(outcomes)
    for id, values in outcomes.items():
        is_larger = np.abs(values[values != 0]).min() > 5 * np.abs(outcomes[reference]).max()
        if is_larger or (is_binary and np.abs(values - outcomes[reference]).max() > 1e-8):
            first, second = (short_list(f"{value:g}" for value in outcomes[key]) for key in (id, reference))
            raise InputError(
                f"Subject {id} has the outcomes {first}, and subject {reference} has {second}, as if they were coded "
                "in two ways. Code them alike. If they really differ, give their usual size: --set reward_scale=1."
            )

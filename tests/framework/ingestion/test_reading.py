"""Each file format and coding decodes to the trials of the clean table, or raises an error that names the cause."""

import contextlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialwise as tw
from trialwise.util import limits


def make_csv_writer(**options):
    return lambda table, directory: table.to_csv(directory / "data.csv", index=False, **options)


def make_edited_text_writer(edit, encoding="utf-8", **options):
    return lambda table, directory: (directory / "data.csv").write_bytes(
        edit(table.to_csv(index=False, **options)).encode(encoding)
    )


def make_edited_table_writer(change):
    return lambda table, directory: make_csv_writer()(change(table), directory)


def write_file_per_subject(table, directory):
    for subject, rows in table.groupby("subject"):
        rows.drop(columns="subject").to_csv(directory / f"{subject}.tsv", sep="\t", index=False)
    (directory / ".DS_Store").write_bytes(b"\0\1")


WRITERS = {
    "tabs": make_csv_writer(sep="\t"),
    "spaces": make_csv_writer(sep=" ", na_rep="NA"),
    "semicolons and decimal commas": make_csv_writer(sep=";", decimal=","),
    "quoted decimal commas": make_csv_writer(decimal=","),
    "everything quoted": make_csv_writer(quoting=1),
    "byte-order mark and CRLF": make_csv_writer(encoding="utf-8-sig", lineterminator="\r\n"),
    "old Mac lines": make_csv_writer(lineterminator="\r"),
    "E-Prime": make_edited_text_writer(lambda text: "C:\\Étude\\run.edat2\n" + text, "utf-16", sep="\t"),
    "Windows-1252 title": make_edited_text_writer(lambda text: "Müller's \"pilot, subject list\n\n" + text, "cp1252"),
    "empty rows": make_edited_text_writer(lambda text: text.replace("\n2,", "\n\n,,,\n2,", 3) + "\n \n"),
    "stray spaces": make_edited_text_writer(lambda text: text.replace(",", " , ")),
    "names as words": make_edited_table_writer(
        lambda table: table.rename(columns=lambda name: name.replace("_", " ").title())
    ),
    "upper case": make_edited_text_writer(str.upper),
    "trailing separators": make_edited_text_writer(lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1)),
    "a repeated header": make_edited_text_writer(lambda text: text.replace("\n2,", f"\n{text.splitlines()[0]}\n2,", 1)),
    "an index column": lambda table, directory: table.to_csv(directory / "data.csv"),
    "shuffled rows and columns": make_edited_table_writer(
        lambda table: table.sample(frac=1, random_state=0).iloc[:, ::-1]
    ),
    "Excel with a title": lambda table, directory: table.to_excel(directory / "data.xlsx", index=False, startrow=2),
    "Parquet": lambda table, directory: table.to_parquet(directory / "data.parquet"),
    "a file for each subject": write_file_per_subject,
}


@pytest.fixture(scope="module")
def with_misses(choices):
    table = choices.astype({"reward": object})
    table.loc[5::40, ["action1", "state", "action2", "reward"]] = None
    table.loc[9::50, ["action2", "reward"]] = None
    return table


@pytest.fixture(scope="module")
def presses(key_presses):
    return key_presses[key_presses["trial"] <= 255].round(1)


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize("data", ["with_misses", "presses"])
def test_digest_is_independent_of_file_format(request, tmp_path, data, file_format):
    table = request.getfixturevalue(data)
    WRITERS[file_format](table, tmp_path)
    assert tw.read(tmp_path).digest == tw.read(tmp_path / "[!.]*").digest == tw.read(table).digest


def recode_labels(table, actions, states, miss):
    codes = {"action1": actions, "action2": actions, "state": states}
    return table.assign(**{name: table[name].map(code).astype(object).fillna(miss) for name, code in codes.items()})


def as_four_options(table):
    return table.assign(action2=table["action2"].map({"L": 1, "R": 2}) + 2 * (table["state"] == "S2"))


@pytest.mark.parametrize(
    "recode",
    [
        lambda t: recode_labels(t, {"L": 1, "R": 2}, {"S1": 3, "S2": 2}, 0).fillna({"reward": 1}),
        lambda t: recode_labels(t, {"L": 0, "R": 1}, {"S1": 0, "S2": 1}, -1),
        lambda t: recode_labels(t, {"L": "Left", "R": "right"}, {"S1": "pink", "S2": "blue"}, "None"),
        lambda t: recode_labels(t, {"L": 9, "R": 10}, {"S1": "a", "S2": "b"}, "NA"),
        lambda t: t.assign(reward=t["reward"].map({0: -1, 1: 25})),
        lambda t: t.assign(reward=t["reward"].map({0: "FALSE", 1: "TRUE"})),
        lambda t: t.assign(state=t["state"].where(t["subject"] != "3", t["state"].map({"S1": "S2", "S2": "S1"}))),
        as_four_options,
        lambda t: as_four_options(t).drop(columns="state"),
    ],
)
def test_two_stage_digest_is_independent_of_coding(with_misses, recode):
    assert tw.read(recode(with_misses)).digest == tw.read(with_misses).digest


@pytest.mark.parametrize(
    ("recode", "expected_note"),
    [
        (
            lambda t: t.assign(response=t["response"].map(dict(enumerate("sfjl", 1)))),
            "s is stimulus 1, f is stimulus 2",
        ),
        (
            lambda t: t.assign(response=t["response"].map(dict(enumerate("yx.-", 1)))),
            ". is stimulus 3, - is stimulus 4",
        ),
        (lambda t: t.assign(response=t["response"] - 1), "0 is stimulus 1"),
        (lambda t: t.assign(response=5 - t["response"]), "4 is stimulus 1"),
        (lambda t: t.assign(rt=t["rt"] / 1000), "in seconds"),
        (
            lambda t: t.assign(trial_type=t["trial_type"].map({"warm-up": "Prac", "random": "R", "pattern": "P"})),
            "warm-up",
        ),
    ],
)
def test_key_press_coding_is_inferred_and_reported(presses, recode, expected_note):
    dataset = tw.read(recode(presses))
    assert dataset.digest == tw.read(presses).digest
    assert expected_note in str(dataset)


def replace_cell(table, column, value, row=7):
    return table.assign(**{column: table[column].astype(object).mask(np.arange(len(table)) == row, value)})


@pytest.mark.parametrize(
    ("data", "corrupt", "settings", "message_pattern"),
    [
        (
            "choices",
            lambda t: t.assign(state=t["state"].sample(frac=1, random_state=0).to_numpy()),
            {},
            "near 50%.*common_probability",
        ),
        ("choices", lambda t: t, {"common_probability": 0.9}, "set to 0.9.*check_transitions=false"),
        ("choices", lambda t: t[:60], {}, "too few trials.*common_probability"),
        ("choices", lambda t: replace_cell(t, "trial", 3), {}, "row 9.*duplicate trial number.*--column session"),
        ("choices", lambda t: replace_cell(t, "reward", 2), {}, "row 9.*third value, '2'"),
        ("choices", lambda t: t.assign(reward=t["reward"] + 1), {}, "rewarded="),
        (
            "choices",
            lambda t: replace_cell(recode_labels(t, {"L": 0, "R": 1}, {"S1": 1, "S2": 2}, 0), "action1", 2),
            {},
            "third label, '2'",
        ),
        ("choices", lambda t: t.assign(reward=t["reward"].where(t["reward"] == 1)), {}, "write 0 where"),
        (
            "choices",
            lambda t: t.assign(reward=t["reward"].where((t["reward"] == 1) | (t["subject"] != "2"))),
            {},
            "of this subject",
        ),
        (
            "choices",
            lambda t: t.assign(subject=t["subject"].mask(t.index < 70, "01"), session=(t["trial"] > 70) + 1),
            {},
            "seem to be one person",
        ),
        (
            "presses",
            lambda t: t.assign(stimulus=t["stimulus"] - (t["subject"] == "2")),
            {},
            "1 never sees the stimulus '0'",
        ),
        ("choices", lambda t: replace_cell(t, "subject", "1.0"), {}, "decimal point"),
        ("choices", lambda t: t.rename(columns={"subject": "User"}), {}, "subject=User"),
        ("choices", lambda t: replace_cell(t, "subject", "NA"), {}, "row 9: the subject is 'NA'"),
        ("choices", lambda t: replace_cell(t, "subject", None), {}, "row 9.*blank"),
        ("choices", lambda t: replace_cell(t.assign(subject="s" + t["subject"]), "subject", "S1"), {}, "letter case"),
        ("choices", lambda t: t.assign(Reward=0), {}, "2 columns named"),
        ("choices", lambda t: t.drop(columns="state"), {}, "--column state=NAME"),
        ("choices", lambda t: t.assign(session=np.resize(["drug", "placebo"], len(t))), {}, "no consistent order"),
        ("presses", lambda t: replace_cell(t, "rt", "1e308"), {}, "row 9: '1e308'.*not a number"),
        ("presses", lambda t: replace_cell(t, "rt", "fast"), {}, "row 9: 'fast'.*not a number"),
        ("presses", lambda t: replace_cell(t.assign(rt=t["rt"].astype(int)), "rt", "1,204"), {}, "thousands separator"),
        ("presses", lambda t: replace_cell(t, "stimulus", 11), {}, "row 9.*'11' does not fit"),
        ("presses", lambda t: replace_cell(t, "response", "q"), {}, "row 9.*missed=q"),
        ("presses", lambda t: replace_cell(t, "trial_type", "probe"), {}, "row 9.*'probe'"),
        ("presses", lambda t: t.assign(stimulus=t["stimulus"].map(dict(enumerate("sfjl", 1)))), {}, "stimuli=A,B,C"),
        ("presses", lambda t: t, {"split_sessions": 7}, "no session 7"),
    ],
)
def test_inconsistent_data_raise_error_that_names_cause(request, tmp_path, data, corrupt, settings, message_pattern):
    corrupt(request.getfixturevalue(data)).to_csv(tmp_path / "data.csv", index=False)
    with pytest.raises(tw.InputError, match=message_pattern):
        tw.read(tmp_path / "data.csv", settings=settings)


def test_same_file_name_in_different_directories_gives_distinct_subjects(tmp_path, choices):
    for subject, rows in choices.groupby("subject"):
        (tmp_path / subject).mkdir()
        rows.drop(columns=["subject", "trial"]).to_csv(tmp_path / subject / "data.csv", index=False)
    assert len(tw.read(tmp_path / "*/data.csv").subjects) == 4


def test_oversized_input_is_rejected(choices, presses, monkeypatch):
    with pytest.raises(tw.InputError, match="limit is 64 stimuli"):
        tw.read(presses.assign(stimulus=presses["trial"]))
    with pytest.raises(tw.InputError, match="levels=40"):
        tw.fit(presses, settings={"levels": 40})
    monkeypatch.setattr(limits, "MAX_SUBJECTS", 3)
    with pytest.raises(tw.InputError, match="4 subjects, and the limit is 3"):
        tw.read(choices)


def test_subject_ids_round_trip_and_formulas_are_escaped(cli, choices):
    ids = {"1": "007", "2": "=SUM(A1,2)", "3": "NA", "4": "'-1 <b>$x$"}
    choices.assign(subject=choices["subject"].map(ids)).to_csv("data.csv", index=False)
    cli("fit", "data.csv", "--models", "MB:beta1+eta1", "--out", "run")
    assert set(tw.load("run").evidence["subject"]) == set(ids.values())
    raw = pd.read_csv("run/evidence.csv", dtype=str, keep_default_na=False)["subject"]
    assert set(raw) == {"007", "'=SUM(A1,2)", "NA", "''-1 <b>$x$"}
    cli("score", "data.csv", "--params", "run/parameters.csv", "--out", "scores.csv")
    assert ',"=' not in Path("scores.csv").read_text()


CELLS = st.sampled_from(
    ["1", "2", "0", "-1", "3", "L", "R", "", "NA", "0,5", "1e9", "inf", '"', "é", "=1", "350", "p", " "]
)
HEADERS = [
    ["subject", "action1", "state", "action2", "reward", "trial", "session"],
    ["subject", "stimulus", "response", "rt", "block", "trial_type", "epoch"],
    ["level1_choice", "level2_choice", "reward"],
    ["stimulus", "rt", "correct", "session"],
]


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data())
def test_random_table_fits_or_raises_input_error(tmp_path_factory, data):
    header = [name for name in data.draw(st.sampled_from(HEADERS)) if data.draw(st.integers(0, 14)) != 7]
    valid_values = {"rt": ["300", "350", "410"], "reward": ["0", "1"], "correct": ["1", "0"], "trial_type": ["p", "r"]}
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    n_rows = data.draw(st.sampled_from([0, 1, 2, 9, 60]))
    rows = [
        [str(t) if name == "trial" else rng.choice(valid_values.get(name, ["1", "2"])) for name in header]
        for t in range(n_rows)
    ]
    for _ in range(data.draw(st.integers(0, 3)) if rows and header else 0):
        cell = data.draw(CELLS)
        column = rng.integers(len(header))
        for row in rows if data.draw(st.booleans()) else [rows[rng.integers(n_rows)]]:
            row[column] = cell
    path = tmp_path_factory.getbasetemp() / "any.csv"
    separator = data.draw(st.sampled_from(",;\t"))
    path.write_text("\n".join(separator.join(row) for row in [header, *rows]), encoding="utf-8")
    if "rt" in header:
        options = {"models": ["UCRP"], "settings": {"refine": False, "draws": 8}}
    else:
        options = {"models": ["MB:beta1+eta1"], "settings": {"common_probability": 0.7, "check_transitions": False}}
    with contextlib.suppress(tw.InputError):
        assert tw.fit(path, jobs=1, **options).failed["problems"].tolist() == []


@given(st.binary(max_size=200), st.sampled_from([".csv", ".xlsx", ".parquet"]))
def test_random_bytes_raise_input_error(tmp_path_factory, content, suffix):
    path = tmp_path_factory.getbasetemp() / f"any{suffix}"
    path.write_bytes(content)
    with pytest.raises(tw.InputError, match="any"):
        tw.read(path)


def test_key_mapping_is_inferred_per_subject(presses):
    dataset = tw.read(
        presses.assign(response=presses["response"].where(presses["subject"] == "1", 5 - presses["response"]))
    )
    assert dataset.digest == tw.read(presses).digest
    assert "Keys of subjects 2: 4 is stimulus 1" in str(dataset)


def test_zero_based_subject_coding_is_not_decoded_as_misses(choices):
    with pytest.raises(tw.InputError, match="subject 2 it is one of only two labels"):
        tw.read(choices.assign(action1=choices["action1"].map({"L": 1, "R": 2}) - (choices["subject"] == "2")))


def test_cumulative_trial_counter_takes_precedence_over_restarting_blocks(presses):
    table = presses.drop(columns="epoch").assign(block=(presses["block"] - 1) % 2)
    assert tw.read(table).table["row"].is_monotonic_increasing


@pytest.mark.parametrize("names", [("day1_pre", "day1_post"), ("28/01/2024", "02/02/2024"), ("day2", "day10")])
def test_sessions_are_sorted_chronologically(choices, names):
    table = choices.assign(session=np.where(choices["trial"] <= 75, *names))
    assert tw.read(table).table["row"].is_monotonic_increasing


def test_covariate_with_thousands_separators_is_rejected(choices):
    with pytest.raises(tw.InputError, match="thousands separator"):
        tw.read(
            choices, subjects_table=pd.DataFrame({"subject": list("1234"), "income": ["950", "1,200", "870", "900"]})
        )


def test_bids_participant_ids_match_numbered_subjects(choices):
    table = pd.DataFrame({"participant_id": ["sub-04", "sub-03", "sub-02", "sub-01"], "age": [40, 30, 20, 10]})
    assert tw.read(choices, subjects_table=table).covariates == {str(id): {"age": 10 * id} for id in range(1, 5)}
    with pytest.raises(tw.InputError, match="has no row"):
        tw.read(choices, subjects_table=table.replace("sub-04", "sub-1"))


def test_possible_cue_without_any_choice_raises_input_error():
    table = pd.DataFrame({"subject": 1, "choice": "", "reward": [0, 1] * 20, "stimulus": list("abba") * 10})
    with pytest.raises(tw.InputError):
        tw.read(table, task="one-choice")

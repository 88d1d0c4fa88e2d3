"""Multi-file studies: no trial is silently duplicated, misordered or omitted, and no file is overwritten."""

from pathlib import Path

import pandas as pd
import pytest

import trialwise as tw
from helpers import STICKY


def write_subject_files(directory, table, *, name="s{subject}.csv", dropped=()):
    for subject, rows in table.groupby("subject"):
        rows.drop(columns=list(dropped)).to_csv(directory / name.format(subject=subject), index=False)


@pytest.mark.parametrize(("dropped", "copy_name", "rows", "copy_dropped"), [
    (["subject"], "s2 - Copy.csv", slice(150, 300), ["subject"]),
    (["subject"], "backup.csv", slice(150, 210), ["subject"]),
    (["subject"], "all.csv", slice(None), []),
    (["trial"], "s5.csv", slice(150, 300), ["trial"]),
    ([], "s5.csv", slice(150, 300), []),
])  # fmt: skip
def test_duplicate_file_is_named_in_error(tmp_path, choices, dropped, copy_name, rows, copy_dropped):
    write_subject_files(tmp_path, choices, dropped=dropped)
    choices[rows].drop(columns=copy_dropped).to_csv(tmp_path / copy_name, index=False)
    with pytest.raises(tw.InputError, match="copy") as error:
        tw.read(tmp_path)
    assert copy_name.removesuffix(".csv") in str(error.value)


def test_distinct_ids_with_identical_trials_are_reported(choices):
    dataset = tw.read(pd.concat([choices, choices[:150].assign(subject="9")]))
    assert len(dataset.subjects) == 5
    assert "subjects 1, 9 have the very same trials" in str(dataset)


@pytest.mark.parametrize(("first", "second", "sessions", "dropped", "is_ordered"), [
    ("day2", "day10", [1, 1], ["trial"], True),
    ("1_pre", "2_post", ["pre", "post"], ["trial"], True),
    ("2024-01-30_17h05", "2024-02-02_09h10", [1, 1], ["trial"], True),
    ("pre", "post", [1, 2], ["trial"], True),
    ("pre", "post", [1, 1], [], True),
    ("pre", "post", [1, 1], ["trial"], False),
    ("pre", "post", ["pre", "post"], ["trial"], True),
    ("on", "off", ["on", "off"], ["trial"], False),
    ("30-01-2024", "02-02-2024", [1, 1], ["trial"], False),
    ("2024_Jan_30", "2024_Feb_02", [1, 1], ["trial"], False),
])  # fmt: skip
def test_subject_files_are_joined_chronologically_or_rejected(
    tmp_path, choices, first, second, sessions, dropped, is_ordered
):
    for name, session, is_second_half in zip((first, second), sessions, (False, True), strict=True):
        half = choices[(choices["trial"] > 75) == is_second_half].assign(session=session)
        write_subject_files(tmp_path, half, name=f"s{{subject}}_{name}.csv", dropped=dropped)
    sorted_paths = sorted(map(str, tmp_path.iterdir()))
    if is_ordered:
        assert tw.read(sorted_paths).columns["reward"].tolist() == choices["reward"].tolist()
    else:
        with pytest.raises(tw.InputError, match="nothing says which came first"):
            tw.read(sorted_paths)


def test_session_files_are_grouped_by_subject(tmp_path, choices):
    for session, half in choices.groupby(choices["trial"] > 75):
        write_subject_files(tmp_path, half, name=f"sub-{{subject}}_ses-{session + 1}.csv", dropped=["subject"])
    assert list(tw.read(tmp_path).spans) == ["sub-1", "sub-2", "sub-3", "sub-4"]
    assert len(tw.read(tmp_path, columns={"subject": ""}).subjects) == 8


def test_missing_value_code_in_covariate_is_rejected(choices):
    subjects_table = pd.DataFrame({"subject": list("1234"), "age": [21, 35, -999, 28]})
    with pytest.raises(tw.InputError, match="-999 for subject 3"):
        tw.fit(choices, models=[STICKY], subjects_table=subjects_table, settings={"covariates": "age"})


def test_omitted_subjects_are_reported(cli, choices):
    Path("data/later").mkdir(parents=True)
    write_subject_files(Path("data"), choices.assign(phase=choices["subject"].replace(["1", "2", "4"], "main")))
    write_subject_files(Path("data/later"), choices[:150].assign(subject="5"))
    output = cli("fit", "data", "--keep", "phase=main", "--models", STICKY, "--out", "run")
    assert "every row of the subjects 3." in output
    assert "(later) are not read" in output


def test_parameter_row_without_leading_zeros_in_id_is_rejected(choices):
    params = pd.DataFrame({"subject": ["", "2"], "beta1": [1, 5], "eta1": 0.5, "k1": 0})
    with pytest.raises(tw.InputError, match="row 2: this subject is '02' in the data"):
        tw.score(choices.assign(subject="0" + choices["subject"]), params, model=STICKY)


def test_categorical_covariate_is_read_as_text(choices):
    subjects_table = pd.DataFrame({"subject": list("1234"), "site": pd.Categorical([1, 2, 3, 1]), "age": [1, 2, 3, 1]})
    assert tw.read(choices, subjects_table=subjects_table).covariates["2"] == {"site": "2", "age": 2.0}


def test_parameter_file_is_decoded_as_utf_8(tmp_path, choices):
    text = "beta1,eta1,k1\n3,0.4,\N{MINUS SIGN}0.5\n"
    (tmp_path / "p.csv").write_text(text, encoding="utf-8")
    expected = tw.score(choices, {"beta1": 3, "eta1": 0.4, "k1": -0.5}, model=STICKY)
    pd.testing.assert_frame_equal(tw.score(choices, tmp_path / "p.csv", model=STICKY), expected)


def test_command_overwrites_only_trialwise_output(cli, choices):
    choices.to_csv("mine.csv", index=False)
    choices.to_csv("data.csv", index=False)
    before = Path("mine.csv").read_bytes()
    cli("fit", "data.csv", "--models", STICKY, "--models", "H:beta1+eta1", "--out", "run")
    for command, options in [
        (["simulate", "--subjects", 2, "--model"], [STICKY, "HCRP"]),
        (["score", "data.csv", "--params", "run/parameters.csv", "--model"], [STICKY, "H"]),
        (["compare", "run", "--families", "--by"], ["ibic", "bms"]),
    ]:
        for option in options:
            cli(*command, option, "--out", f"{command[0]}.csv")
        assert "did not write" in cli(*command, options[0], "--out", "mine.csv", status=2)
        assert "written as CSV" in cli(*command, options[0], "--out", "table.xlsx", status=2)
    assert Path("mine.csv").read_bytes() == before


def test_non_table_argument_raises_input_error(choices):
    for invalid_data in (choices.groupby("subject"), {1: choices}, 7):
        with pytest.raises(tw.InputError, match="is no table"):
            tw.read(invalid_data)

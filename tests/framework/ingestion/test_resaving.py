"""A study that is renamed, reordered, split and saved again has the same likelihood, or raises `InputError`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

import trialwise as tw

MODELS = {
    "MB:beta1+eta1+k1": {"beta1": 4, "eta1": 0.5, "k1": 0.5},
    "RW:eta+beta": {"eta": 0.4, "beta": 2},
    "Trigram": {"alpha": 3, "tau": 60},
}
NAMES = {
    "subject": ["subject", "Participant ID", "subjID", "PID", "prolific_pid", "Subj_Nr"],
    "session": ["session", "Day", "ses", "visit", "session_number"],
    "trial": ["trial", "Trial No", "trial_number", "trialNum"],
}
SESSIONS = [
    (1, 2),
    ("day9", "day10"),
    ("pre", "post"),
    ("28/01/2025", "04/02/2025"),
    ("2025-01-28", "2025-02-04"),
    ("t1_pre", "t1_post"),
]
PATHS = [
    "{subject}_ses-{n}",
    "day{n}/{subject}",
    "sub-{subject}/ses-{n}/beh/sub-{subject}_ses-{n}_beh",
    "{subject}/session{n}",
]


@pytest.fixture(scope="module")
def studies():
    studies_by_model = {}
    for name, values in MODELS.items():
        table = tw.simulate(name, values, subjects=3, trials=170).filter(regex="^(?!true_|epoch)").round(1)
        second_half = table["trial"] > 85
        table = table.assign(
            subject="s" + table["subject"], session=second_half + 1, trial=table["trial"] - 85 * second_half
        )
        studies_by_model[name] = table, compute_likelihoods(table, name)
    return studies_by_model


def compute_likelihoods(data, name):
    return np.sort(tw.score(data, MODELS[name], model=name).groupby("subject")["log_likelihood"].sum())


def save_table(table, path, file_format):
    path.parent.mkdir(parents=True, exist_ok=True)
    if file_format == "parquet":
        table.set_index(table.columns[0]).to_parquet(f"{path}.parquet")
    elif file_format == "xlsx":
        table.to_excel(f"{path}.xlsx", index=False, startrow=1)
    elif file_format == "mat":
        savemat(
            f"{path}.mat",
            {"data": {name.replace(" ", "_"): np.array(list(column), dtype=object) for name, column in table.items()}},
        )
    else:
        separator, encoding, title = file_format
        text = table.to_csv(index=False, sep=separator, decimal="," if separator == ";" else ".")
        path.with_name(f"{path.name}.csv").write_bytes((title + text).encode(encoding))


TEXT = st.tuples(
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "Étude 2, pilot\r\n"]),
)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.data())
def test_likelihood_is_independent_of_file_layout(studies, tmp_path_factory, data):
    def draw_option(options):
        return data.draw(st.sampled_from(options))

    name = draw_option(list(MODELS))
    directory = tmp_path_factory.mktemp("study")
    table, expected = studies[name]
    file_format = data.draw(TEXT | st.sampled_from(["parquet", "xlsx", "mat"]))
    table = draw_option([table, table.sample(frac=1, random_state=0), table.iloc[::-1, ::-1]])
    source_names = {canonical_name: draw_option(aliases) for canonical_name, aliases in NAMES.items()}
    labels = draw_option(SESSIONS)
    labelled_table = table.assign(session=table["session"].map(dict(enumerate(labels, 1))))
    if (split := draw_option(["whole", "subject", *PATHS])) == "whole":
        save_table(labelled_table.rename(columns=source_names), directory / "all", file_format)
    elif split == "subject":
        for subject, rows in labelled_table.groupby("subject"):
            save_table(
                rows.drop(columns=draw_option([[], ["subject"]])).rename(columns=source_names),
                directory / subject,
                file_format,
            )
    else:
        dropped_columns = draw_option([["session"], ["subject", "session"]])
        for (subject, n), rows in table.groupby(["subject", "session"]):
            save_table(
                rows.drop(columns=dropped_columns).rename(columns=source_names),
                directory / split.format(subject=subject, n=n),
                file_format,
            )
    assert compute_likelihoods(directory, name) == pytest.approx(expected)


@pytest.mark.parametrize(
    "names",
    [
        ["s1_drug", "s1_placebo", "s2_drug", "s2_placebo"],
        ["a/s1", "b/s1", "a/s2", "b/s2"],
        ["run1", "run2", "run3", "run4"],
    ],
)
def test_file_names_with_ambiguous_subjects_are_rejected(tmp_path, choices, names):
    for name, (_, rows) in zip(names, choices.groupby("subject"), strict=True):
        save_table(rows.drop(columns="subject"), tmp_path / name, (",", "utf-8", ""))
    with pytest.raises(tw.InputError, match="could be one subject's or two"):
        tw.read(tmp_path / "**/*.csv")
    assert len(tw.read(tmp_path / "**/*.csv", columns={"subject": ""}).subjects) == 4


def test_matlab_struct_array_of_trials_is_read(tmp_path, choices):
    subject_rows = choices.query("subject == '1'")
    savemat(
        tmp_path / "a.mat",
        {
            "subject": "1",
            "trials": pd.DataFrame(subject_rows.drop(columns="subject"), dtype=object).to_records(index=False),
        },
    )
    assert (
        tw.read(tmp_path / "a.mat", settings={"common_probability": 0.7}).digest
        == tw.read(subject_rows, settings={"common_probability": 0.7}).digest
    )


@pytest.mark.slow
def test_matlab_file_that_crashes_the_parser_is_refused(tmp_path, choices):
    path = tmp_path / "a.mat"
    numbers = choices.replace({"L": 0, "R": 1, "S1": 1, "S2": 2}).astype(float)
    savemat(path, {name: column.to_numpy() for name, column in numbers.items()})
    content = path.read_bytes()
    corrupt = bytearray(content)
    corrupt[content.index(b"subject") + 8] = 200  # The type code of the first variable's values.
    path.write_bytes(corrupt)
    with pytest.raises(tw.InputError, match=r"a\.mat (is corrupt|cannot be read)"):
        tw.read(path)
    path.write_bytes(content)
    assert tw.read(path).digest == tw.read(numbers).digest


def test_delimiter_setting_is_applied(tmp_path, choices):
    choices.to_csv(tmp_path / "a.txt", sep=":", index=False)
    assert tw.read(tmp_path / "a.txt", settings={"delimiter": ":"}).digest == tw.read(choices).digest

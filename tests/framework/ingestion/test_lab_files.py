"""Realistic lab files. Each decodes to the trials of a clean file, or raises an error that names the cause."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import trialwise as tw
from helpers import CASES
from trialwise.discovery.registry import Registry

CHOICES = "--params params.csv --set common_probability=0.8"
PRESSES = "--params srt_params.csv"
DESIGN = "--params two_stage_params.csv"
MATRIX = " ".join(f"--column {name}=column{k}" for k, name in enumerate(pd.read_csv(CASES / "files/clean.csv"), 1))


@pytest.fixture
def score(cli, tmp_path):
    for directory in ("files", "designs"):
        shutil.copytree(CASES / directory, tmp_path, dirs_exist_ok=True)

    def run_score(arguments, status=0):
        output = cli("score", *shlex.split(arguments), "--out", "out.csv", status=status)
        if status:
            return output
        scores = pd.read_csv("out.csv", dtype={"subject": str})
        return pytest.approx(scores["log_likelihood"].sum(), abs=1e-3), scores["subject"].nunique(), output

    return run_score


@pytest.mark.parametrize(("data", "note"), [
    ("two_sheets.xlsx", "trial_no is trial"),
    ("'nested/**/*.csv'", "4 subjects"),
    ("pre_post_sorted.csv", "pre, post"),
    ("dates_sorted.csv", "28/01/2025, 04/02/2025"),
    ("own_dates.csv", "order"),
    ("counterbalanced.csv", "trial numbers"),
    ("bids", "participants.tsv"),
    ("'bids/sub-*/ses-*/beh/*.tsv'", "sub-01"),
    ("'days/**/*.csv'", "day1, day2"),
    ("days", "day1, day2"),
    ("'days/*/*' --set 'path={session}/{subject}.csv'", "s01"),
    ("id_index.parquet", "s01"),
    ("prolific_pid.csv", "prolific_pid is subject"),
    ("participant_id.csv", "participant_id is subject"),
    ("trial_number.csv", "trial_number is trial"),
    ("practice.csv", "phase is practice"),
    ("practice.csv --keep phase=main", "phase is not main"),
    ("footer.csv", "row 322"),
    ("'study [2025]/*.csv'", "4 subjects"),
    ("struct.mat", "s01"),
    (f"matrix.mat {MATRIX}", "4 subjects"),
    ("jspsych", "two stages are joined"),
    ("transition.csv --column transition= --keep subject=s01 --keep subject=s02 --keep subject=s03", None),
    ("timeout_rt.csv", "rt2 is 0 or less"),
    ("timeout_flag.csv", "timeout1 marks"),
])  # fmt: skip
def test_likelihood_matches_clean_file(score, data, note):
    total, n_subjects, output = score(f"{data} {CHOICES}")
    assert (total, n_subjects) == ((-245.7305, 4) if note else (-173.5889, 3))
    assert (note or "") in output


@pytest.mark.parametrize(("arguments", "expected_phrases"), [
    (f"stray_quote.csv {CHOICES}", ["row 101"]),
    (f"stray_quote.tsv {CHOICES}", ["row 101"]),
    (f"table_twice.csv {CHOICES}", ["row 323", "repeat"]),
    (f"session_twice.csv {CHOICES}", ["s02", "repeat"]),
    (f"subject_twice.csv {CHOICES}", ["s03", "repeat"]),
    (f"error_cells.xlsx {CHOICES}", ["#DIV/0!", "row 12"]),
    (f"matrix.mat {CHOICES}", ["column7", "--column"]),
    (f"transition.csv {CHOICES}", ["s04"]),
    (f"mapping_one_session.csv {DESIGN}", ["s2", "session 3", "reset_each"]),
    (f"mapping_within_session.csv {DESIGN}", ["around trial 1", "check_transitions=false"]),
    (f"blocks.csv {DESIGN} --set reset_each=session", ["--column session="]),
    (f"rt_from_start.csv {PRESSES}", ["onset", "response_time"]),
    (f"rt_999.csv {PRESSES}", ["missed=999"]),
])  # fmt: skip
def test_invalid_file_exits_2_and_names_cause(score, arguments, expected_phrases):
    output = score(arguments, status=2)
    assert all(phrase in output for phrase in expected_phrases), output


@pytest.mark.parametrize(("arguments", "value"), [
    (f"padded_ids.csv --keep subject=7 {CHOICES}", -71.8984),
    (f"srt_clean.csv --set regressors=paper {PRESSES}", 805.8951),
    (f"frequent_misses.csv {DESIGN}", -453.335),
    (f"mapping_by_session.csv {DESIGN} --set reset_each=session", -762.217),
    (f"mapping_one_session.csv {DESIGN} --set reset_each=session --set common_probability=0.8", -762.217),
    (f"blocks.csv {DESIGN} --set reset_each=block", -806.686),
    (f"blocks_in_sessions.csv {DESIGN} --set reset_each=block", -806.686),
    (f"forced.csv {DESIGN}", -589.808),
    (f"four_names.csv {DESIGN}", -574.171),
])  # fmt: skip
def test_likelihood_matches_reference_value(score, arguments, value):
    assert score(arguments)[0] == value


@pytest.mark.parametrize(("arguments", "clean"), [
    ("srt_keys_reversed.csv", "srt_clean.csv"),
    ("srt_keys_new.csv", "srt_clean.csv"),
    ("srt_presses.csv", "srt_clean.csv"),
    ("srt_presses_no_trial.csv", "srt_clean.csv"),
    ("clock_times.csv", "serial_rt_plain.csv"),
    ("screen_types.csv --keep trial_type=key-response --column trial_type=", "serial_rt_plain.csv"),
])  # fmt: skip
def test_key_press_likelihood_matches_clean_file(score, arguments, clean):
    assert score(f"{arguments} {PRESSES}")[0] == score(f"{clean} {PRESSES}")[0].expected


def test_unflagged_corrections_require_corrections_setting(score):
    pd.read_csv("srt_presses_no_trial.csv").drop(columns="press").to_csv("unmarked.csv", index=False)
    assert "corrections=drop" in score(f"unmarked.csv {PRESSES}", status=2)
    assert score(f"unmarked.csv --set corrections=drop {PRESSES}")[0] == score(f"srt_clean.csv {PRESSES}")[0].expected


@pytest.mark.parametrize(("file", "options"), [("rt_999.csv", "--set missed=999"), ("rt_999_no_response.csv", "")])
def test_missing_rt_code_is_equivalent_to_blank(score, file, options):
    pd.read_csv(file).replace({"rt": {999: None}}).to_csv("blank.csv", index=False)
    assert score(f"{file} {options} {PRESSES}")[0] == score(f"blank.csv {PRESSES}")[0].expected


def test_skipped_directories_and_unscorable_data_are_reported(score):
    assert "(late) are not read" in score(f"nested {CHOICES}")[2]
    pd.read_csv("srt_clean.csv").assign(rt=None).to_csv("blank.csv", index=False)
    assert "No trial can be scored" in score(f"blank.csv {PRESSES}", status=2)


def test_quoted_newline_and_consistent_transition_column_are_accepted(score):
    table = pd.read_csv("clean.csv")
    table["comment"] = ["looked away,\nthen, back" if row == 99 else "" for row in table.index]
    table["transition"] = ((table["action1"] == "R") == (table["state"] == "S1")).map({True: "common", False: "rare"})
    table.to_csv("noted.csv", index=False)
    assert score(f"noted.csv {CHOICES}")[:2] == (-245.7305, 4)


@pytest.mark.parametrize(
    ("column", "row", "value"), [("session", 7, 11), ("session", 319, 22), ("subject", 319, "s40"), ("session", 50, 1)]
)
def test_mistyped_session_or_subject_is_rejected(score, column, row, value):
    table = pd.read_csv("clean.csv").drop(columns="trial")
    table.loc[row, column] = value
    table.to_csv("slip.csv", index=False)
    assert f"row {row + 2}: the {column} '{value}'" in score(f"slip.csv {CHOICES}", status=2)


def test_named_dataframe_index_is_read_as_column(score):
    table = pd.read_csv("clean.csv")
    values = pd.read_csv("params.csv").assign(subject="").set_index("subject", drop=False)
    options = {"settings": {"common_probability": 0.8}}
    total = tw.score(table.set_index("subject", drop=False), values, **options)["log_likelihood"].sum()
    assert total == pytest.approx(-245.7305, abs=1e-4)
    with pytest.raises(tw.InputError, match="its index"):
        tw.score(table.drop(columns=["session", "trial"]).set_index("subject").rename_axis(None), values, **options)


def test_reset_each_applies_to_serial_rt_models(key_presses):
    first_subject = key_presses.query("subject == '1'")
    for name, values in (("UCRP", {"alpha": 3, "tau": 600}), ("Delta2", {"eta": 0.05})):
        all_sessions = tw.score(first_subject, values, model=name, settings={"reset_each": "session"})
        second_session = tw.score(first_subject.query("session == '2'"), values, model=name)
        assert all_sessions["p_response"][850:].to_numpy() == pytest.approx(second_session["p_response"].to_numpy())


def test_loop_that_ignores_resets_is_rejected(choices):
    @tw.loop_model("two-stage", tw.Parameter("p", 0, 1))
    def Counting(trials, p):
        proportion = (trials.action1.cumsum() - trials.action1 + p) / (1 + (trials.action1 >= 0).cumsum())
        return trials.action1 * proportion + (1 - trials.action1) * (1 - proportion), 0 * proportion + 0.5

    with pytest.raises(tw.InputError, match="remembers what came before a reset"):
        tw.fit(choices.assign(block=choices["trial"] // 80), models=[Counting], settings={"reset_each": "block"})


@pytest.mark.slow
def test_fit_handles_likelihood_maximum_at_support_boundary(score, cli):
    cli(
        "fit",
        "two_stage_plain.csv",
        "--plugin",
        "cliff.py",
        "--models",
        "Cliff",
        "--set",
        "random_responders=false",
        "--out",
        "cliff",
    )
    results = tw.load("cliff")
    data = tw.read("two_stage_plain.csv")
    model = data.ready(Registry(["cliff.py"]).model("Cliff"), {})
    group = results.rows("group", model).iloc[0]
    betas = np.exp(stats.norm(group["mean"], group["sd"]).ppf((np.arange(4000) + 0.5) / 4000))
    log_likelihoods = [model.likelihood(subject)(betas[:, None]) for subject in data.subjects]
    expected = special.logsumexp(log_likelihoods, axis=1, b=1 / len(betas)).sum()
    fit = results.rows("models", model).iloc[0]
    assert fit["log_evidence"] == pytest.approx(expected, abs=3 * fit["log_evidence_se"])
    parameters = results.rows("parameters", model)
    assert parameters["upper"].max() <= 2
    assert parameters["estimate"].between(parameters["lower"], parameters["upper"]).all()

"""Files whose column names mislead. Each gives a known result, or an error that names the column and the remedy."""

import pandas as pd
import pytest

import trialwise as tw
from helpers import CASES

READING = CASES / "reading"
TIMED_PLAIN = CASES / "designs/timed_plain.csv"


def compute_log_likelihood(name, params=None, model="RW:eta+beta", settings=None):
    params = params or {"eta": 0.3, "beta": 3}
    scores = tw.score(READING / name, params, model=model, settings={"initial_value": 0} | (settings or {}))
    return scores["log_likelihood"].sum()


@pytest.mark.parametrize(("name", "unused"), [
    ("stimulus_is_feedback_picture.csv", ["stim"]),
    ("day_is_trial.csv", ["day"]),
    ("ses_is_socioeconomic.csv", ["SES"]),
    ("gng_miss_flag.csv", ["hit", "miss", "false_alarm"]),
    ("condition_practice_group.csv", ["condition"]),
    ("rare_option.csv", []),
    ("pays_999.csv", []),
])  # fmt: skip
def test_misleading_column_is_unused_and_every_trial_is_scored(name, unused):
    table = pd.read_csv(READING / name)
    dataset = tw.read(READING / name)
    assert list(dataset.unused) == unused
    assert dataset.digest == tw.read(table.drop(columns=unused)).digest
    assert sum(subject.n_observations for subject in dataset.subjects) == len(table)


@pytest.mark.parametrize(("name", "message", "remedy"), [
    ("points_is_running_total.csv", "'points'.*running total.*--column reward=", {"columns": {"reward": "win"}}),
    ("loss_is_flag.csv", "'loss'.*--column loss=", {"columns": {"loss": ""}}),
    ("animal_is_stimulus_no_trial", "'animal'.*--column subject=", {"columns": {"subject": ""}}),
    ("timeout_is_penalty.csv", "'timeout'.*--column timeout=", {"columns": {"timeout": ""}}),
    ("gng_no_response_label.csv", "'none'.*'choice'.*options=", {"settings": {"options": "left,none,right"}}),
    ("outcome_words_and_points.csv", "outcome, points.*--column 'reward=", {"columns": {"reward": "points"}}),
    ("new_bandit_each_block.csv", "'block'.*reset_each=block", {"settings": {"reset_each": "block"}}),
    ("points_1000.csv", "'1,000'.*'reward'.*decimal_mark", {"settings": {"decimal_mark": "."}}),
    ("microseconds.csv", "'rt'.*rt_unit", {"settings": {"rt_unit": "us"}}),
    ("control_50_50.csv", "differs between subjects.*s07.*--keep", {"keep": {"subject": ["s01", "s02", "s03"]}}),
])  # fmt: skip
def test_ambiguous_file_raises_error_whose_remedy_reads_it(name, message, remedy):
    with pytest.raises(tw.InputError, match=message):
        tw.read(READING / name)
    dataset = tw.read(READING / name, **remedy)
    assert sum(subject.n_trials for subject in dataset.subjects) == len(dataset.table)


@pytest.mark.parametrize(("name", "expected"), [
    ("clean.csv", -74.997),
    ("clean.csv.gz", -74.997),
    ("sorted_by_reward.csv", -74.997),
    ("bids", -74.997),
    ("psychopy", -74.997),
    ("jspsych", -74.997),
    ("partitioned.parquet", -78.875),
    ("timeout_letters.csv", -67.613),
])  # fmt: skip
def test_format_gives_reference_log_likelihood(name, expected):
    assert compute_log_likelihood(f"formats/{name}", {"eta": 0.4, "beta": 4}) == pytest.approx(expected, abs=1e-3)
    assert len(tw.read(READING / "formats" / name).subjects) == 3


def test_pair_codes_and_null_choices_give_reference_log_likelihoods():
    assert compute_log_likelihood("pair_codes.txt") == pytest.approx(-457.801, abs=1e-3)
    go_no_go = compute_log_likelihood("go_no_go_null.csv", settings={"options": "null,space"})
    assert go_no_go == pytest.approx(-375.765, abs=1e-3)


@pytest.mark.parametrize("name", ["signed_rt.csv", "list_cells.csv"])
def test_reaction_time_coding_matches_plain_file(name):
    assert tw.read(READING / name).digest == tw.read(TIMED_PLAIN).digest


def test_units_and_number_formats_apply_to_the_whole_study():
    slow = READING / "slow_rts_seconds.csv"
    assert tw.read(slow).columns["rt"] == pytest.approx(pd.read_csv(slow)["rt"].to_numpy())
    assert tw.read(READING / "microseconds.csv", settings={"rt_unit": "us"}).columns["rt"][0] == 330.016
    settings = {"decimal_mark": "."}
    assert set(tw.read(READING / "points_1000.csv", settings=settings).columns["reward"]) == {500, 1000}
    with pytest.raises(tw.InputError, match="'1,000' in the column 'dose'"):
        tw.read(READING / "dose_trials.csv", subjects_table=READING / "dose.csv")
    dataset = tw.read(READING / "dose_trials.csv", subjects_table=READING / "dose.csv", settings=settings)
    assert dataset.covariates["3"] == {"dose": 1000}


def test_screen_counter_is_not_the_trial_number():
    columns = {"stimulus": "correct_pos", "response": "resp_button", "trial_type": "r_or_p"}
    inferred, stated = (
        tw.read(READING / "screen_counter.csv", columns=columns | extra, keep={"first_response": 1})
        for extra in ({}, {"trial": "trial_number"})
    )
    assert inferred.digest == stated.digest
    assert len(inferred.table) == 320


def test_valid_studies_are_read():
    assert len(tw.read(READING / "nfd_ids_across_sessions.csv").subjects) == 2
    assert len(tw.read(READING / "two_perseverators_one_schedule_files").subjects) == 6
    assert len(tw.read(READING / "second_press.csv", settings={"corrections": "drop"}).table) == 300
    trial_types = tw.read(READING / "srt_type_sequence.csv").table["trial_type"]
    assert trial_types.value_counts().to_dict() == {"pattern": 1440, "random": 288}


def test_subjects_table_id_names_the_id_column():
    paths = {"data": READING / "study_id_trials.csv", "subjects_table": READING / "study_id_people.csv"}
    with pytest.raises(tw.InputError, match="subjects_table_id"):
        tw.read(**paths)
    assert tw.read(**paths, settings={"subjects_table_id": "study_id"}).covariates["1"] == {"age": 31}


def test_analyse_reads_subjects_table_with_its_settings(choices):
    people = pd.DataFrame({"code": choices["subject"].unique(), "arm": ["a", "b"] * 2})
    options = {"subjects_table": people, "group": "arm", "settings": {"subjects_table_id": "code"}}
    tables = tw.analyse(tw.read(choices), only=["stage1-stay"], **options)
    assert set(tables["stage1-stay-group"]["group"]) == {"a", "b"}


def test_blank_covariate_error_names_subject_and_option(choices):
    subjects = pd.DataFrame({"subject": list("1234"), "group": ["a", None, "b", "b"], "age": [20, 30, None, 25]})
    with pytest.raises(tw.InputError, match="--drop subject=2"):
        tw.read(choices, subjects_table=subjects)
    with pytest.raises(tw.InputError, match="--drop subject=3"):
        tw.fit(choices, models=["MB:beta1+eta1"], subjects_table=subjects, group="", settings={"covariates": "age"})

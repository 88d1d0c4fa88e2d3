"""The reading rules hold in both directions, and known formats follow their standards."""

import json

import numpy as np
import pandas as pd
import pytest
from openpyxl import load_workbook
from scipy.io import savemat

import trialwise as tw
from helpers import CASES

RW = {"model": "RW:eta+beta", "params": {"eta": 0.4, "beta": 4}}


@pytest.fixture(scope="module")
def bandit():
    return pd.read_csv(CASES / "reading/formats/clean.csv", dtype={"subject": str})


@pytest.fixture(scope="module")
def pairs():
    """A selection task with the options in `left` and `right`, the chosen `option`, and its `side`."""
    table = pd.read_csv(CASES / "reading/pair_codes.txt", sep="\t")
    left = (table["type"] // 10).map(dict(enumerate("ABCDEF", 1)))
    right = (table["type"] % 10).map(dict(enumerate("ABCDEF", 1)))
    side = np.where(table["choice"] == 1, "left", "right")
    option = left.where(side == "left", right)
    return table[["subjID", "reward"]].assign(left=left, right=right, side=side, option=option)


def compute_log_likelihood(data, **options):
    return tw.score(data, **RW, **options)["log_likelihood"].sum()


def assert_same_likelihood(data, clean, **options):
    assert compute_log_likelihood(data, **options) == pytest.approx(compute_log_likelihood(clean))


def test_real_cue_under_usual_name_is_used():
    table = pd.read_csv(CASES / "reading/go_no_go_null.csv").fillna({"choice": "nogo"})
    assert_same_likelihood(table.rename(columns={"cue": "stim"}), table)


def test_column_named_by_user_is_not_tested():
    path = CASES / "reading/timeout_is_penalty.csv"
    assert (tw.read(path, columns={"timeout": "timeout"}).columns["choice"] < 0).sum() == 111


def test_timeouts_without_outcomes_are_misses(bandit):
    is_late = bandit.index % 9 == 0
    table = bandit.assign(too_slow=is_late, reward=bandit["reward"].mask(is_late, 0))
    assert_same_likelihood(table, bandit[~is_late])


def test_practice_that_does_not_come_first_raises_error(bandit):
    assert_same_likelihood(
        bandit.assign(phase=np.where(bandit["trial"] < 9, "practice", "main")), bandit.query("trial > 8")
    )
    with pytest.raises(tw.InputError, match="practice must come first"):
        tw.read(bandit.assign(phase=np.where(bandit["trial"] > 52, "practice", "main")))


@pytest.mark.parametrize("code", ["timeout", -99])
def test_miss_code_is_decoded_alike_on_every_task(bandit, choices, key_presses, code):
    for table, name in ((bandit, "choice"), (choices, "action1"), (key_presses, "response")):
        coded, blank = (
            table.assign(**{name: table[name].astype(object).mask(table.index % 11 == 0, v)}) for v in (code, None)
        )
        assert tw.read(coded).digest == tw.read(blank).digest


def test_stage_time_under_usual_name_marks_timeouts(choices):
    is_late = choices.index % 13 == 0
    table = choices.assign(RT_stage1=np.where(is_late, -1, 300 + choices.index))
    assert ((tw.read(table).columns["action1"] < 0) == is_late).all()


def test_mixed_time_units_raise_error(bandit):
    with pytest.raises(tw.InputError, match="one unit for the whole study"):
        tw.read(bandit.assign(rt=bandit["rt"] * np.where(bandit["subject"] == "02", 1000, 1)))


@pytest.mark.parametrize("make_times", [
    lambda trials: trials,
    lambda trials: 3.1 * trials + np.sin(trials),
    lambda trials: (pd.Timestamp("2025-01-01") + pd.to_timedelta(3 * trials, "s")).astype(str),
])  # fmt: skip
def test_unused_time_that_reorders_rows_raises_error(bandit, make_times):
    table = bandit.assign(timestamp=make_times(bandit["trial"])).drop(columns="trial")
    assert tw.read(table).unused == ("timestamp",)
    with pytest.raises(tw.InputError, match="--column 'trial=timestamp'"):
        tw.read(table.sort_values("reward", kind="stable"))
    assert (
        tw.read(table.sort_values("reward", kind="stable"), columns={"trial": "timestamp"}).digest
        == tw.read(bandit).digest
    )


def test_unused_duration_is_not_taken_for_a_clock(bandit):
    assert tw.read(bandit.rename(columns={"rt": "decision_time"})).unused == ("decision_time",)


@pytest.mark.parametrize("choice", ["side", "option"])
@pytest.mark.parametrize("has_code", [False, True])
def test_unused_offer_raises_error_and_named_offer_is_read(pairs, choice, has_code):
    table = pairs[["subjID", "reward", "left", "right"]].assign(choice=pairs[choice])
    columns = {"option1": "left", "option2": "right"}
    if has_code:
        table = table.assign(shown=table["left"] + "_" + table["right"]).drop(columns=["left", "right"])
        columns = {"offer": "shown"}
    with pytest.raises(tw.InputError, match=r"gives? the options on offer"):
        tw.read(table)
    scores = tw.score(table, {"eta": 0.3, "beta": 3}, model=RW["model"], columns=columns, settings={"initial_value": 0})
    assert scores["log_likelihood"].sum() == pytest.approx(-457.801, abs=1e-3)


def test_keys_need_the_sides_setting(pairs):
    table = pairs.rename(columns={"left": "option1", "right": "option2"})
    keys = table.assign(choice=pairs["side"].map({"left": "j", "right": "f"}))
    with pytest.raises(tw.InputError, match="--set sides="):
        tw.read(keys)
    assert_same_likelihood(keys, table.assign(choice=pairs["option"]), settings={"sides": "j,f"})


def test_blocks_of_one_continuous_task_need_no_setting():
    table = tw.simulate(RW["model"], RW["params"], subjects=20, trials=200)
    assert_same_likelihood(table.assign(block=table["trial"] // 10), table)


def test_unused_column_that_marks_new_stimuli_raises_error():
    table = pd.read_csv(CASES / "reading/new_bandit_each_block.csv").rename(columns={"block": "game"})
    with pytest.raises(tw.InputError, match="--column block=game --set reset_each=block"):
        tw.read(table.drop(columns="trial"))


def test_bids_sessions_runs_and_events_follow_the_standard(tmp_path, bandit):
    for subject, rows in bandit.groupby("subject"):
        id = f"sub-a+{subject}"
        for index, (session, run) in enumerate([("b", 1), ("b", 2), ("a", 1)]):
            events = rows[20 * index : 20 * index + 20].rename(columns={"rt": "response_time"})
            events = events[["choice", "reward", "response_time"]].assign(
                onset=4.0 * np.arange(20), duration=1, block=1
            )
            events.iloc[3, 2] = -0.05
            events = pd.concat([events[::-1], events[["onset", "duration"]] + 2])
            for root in (tmp_path, tmp_path / "derivatives"):
                path = root / id / f"ses-{session}/func/{id}_ses-{session}_task-x_run-{run}_events.tsv"
                path.parent.mkdir(parents=True, exist_ok=True)
                events.to_csv(path, sep="\t", index=False, na_rep="n/a")
        (tmp_path / id / f"{id}_sessions.tsv").write_text(
            "session_id\tacq_time\nses-a\t2025-02-01\nses-b\t2025-01-01\n"
        )
    for source in (tmp_path, tmp_path / "**/*_events.tsv"):
        assert_same_likelihood(source, bandit, settings={"reset_each": "never"})
    table = tw.read(tmp_path).table
    assert table["block"][:60:20].tolist() == [1, 2, 1]
    assert table["rt"].isna().sum() == 9
    assert table["subject"][0] == "sub-a+01"


def test_jspsych_json_is_read(tmp_path, bandit):
    for subject, rows in bandit.groupby("subject"):
        screens = [{"trial_type": "instructions", "rt": 9000, "response": {"Q0": "yes"}}]
        for row in rows.itertuples():
            screen = {"trial_type": "html-keyboard-response", "stimulus": "<p>+</p>", "response": None, "rt": None}
            screens += [screen, screen | {"response": "fj"[row.choice - 1], "rt": row.rt * 1000, "reward": row.reward}]
        screens = [screen | {"trial_index": index, "subject": subject} for index, screen in enumerate(screens)]
        (tmp_path / f"{subject}.json").write_text(json.dumps(screens))
    (tmp_path / "config.json").write_text("{}")
    assert_same_likelihood(tmp_path, bandit)
    assert list(tw.read(tmp_path).spans) == ["01", "02", "03"]


def test_psychopy_component_columns_are_read(bandit):
    table = bandit.rename(columns={"trial": "loop.thisN", "subject": "participant"})
    table = table.assign(**{"key.keys": "['" + table["choice"].astype(str) + "', '1']", "key.rt": table["rt"]})
    welcome = pd.DataFrame({"participant": ["01"], "start.keys": "space", "start.rt": 9.1})
    assert (
        tw.read(pd.concat([welcome, table.drop(columns=["choice", "rt"])], ignore_index=True)).digest
        == tw.read(bandit).digest
    )


def test_hbayesdm_aversive_outcome_is_a_punishment(bandit):
    table = bandit.rename(columns={"subject": "subjID", "reward": "outcome"}).assign(bluePunish=20, orangePunish=40)
    assert_same_likelihood(table, bandit.assign(reward=-bandit["reward"]))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_text_is_read(tmp_path, bandit, suffix):
    for subject, rows in bandit.groupby("subject"):
        rows.drop(columns="subject").to_csv(tmp_path / f"{subject}.csv.{suffix}", sep=";", decimal=",", index=False)
    assert tw.read(tmp_path).digest == tw.read(bandit).digest


def test_parquet_partition_keys_keep_leading_zeros(tmp_path, bandit):
    bandit.to_parquet(tmp_path / "study", partition_cols=["subject"])
    assert tw.read(tmp_path / "study").digest == tw.read(bandit).digest


def test_formula_without_saved_value_raises_error(tmp_path, bandit):
    bandit.to_excel(tmp_path / "data.xlsx", index=False)
    workbook = load_workbook(tmp_path / "data.xlsx")
    workbook.active["D5"] = "=1-0"
    workbook.save(tmp_path / "data.xlsx")
    with pytest.raises(tw.InputError, match=r"row 5.*'reward'.*UNCALCULATED"):
        tw.read(tmp_path / "data.xlsx")


def test_matlab_file_with_string_object_is_read(tmp_path, bandit):
    path = tmp_path / "data.mat"
    savemat(path, {name: bandit[name].to_numpy(dtype=float) for name in ("subject", "choice", "reward")})

    def encode_element(data_type, payload):
        return np.array([data_type, len(payload)], "<u4").tobytes() + payload + bytes(-len(payload) % 8)

    def encode_array(array_class, *elements):
        return encode_element(14, encode_element(6, np.array([array_class, 0], "<u4").tobytes()) + b"".join(elements))

    dimensions = encode_element(5, np.ones(2, "<i4").tobytes())
    handle = encode_array(13, dimensions, encode_element(1, b""), encode_element(6, bytes(4)))
    string = encode_array(17, *(encode_element(1, text) for text in (b"comment", b"MCOS", b"string")), handle)
    path.write_bytes(path.read_bytes() + string)
    assert_same_likelihood(path, bandit)


def test_reaction_time_that_rounds_to_zero_is_missing(key_presses):
    seconds = key_presses["rt"] / 1000
    data = tw.read(key_presses.assign(rt=seconds.mask(seconds.index == 20, 1e-20)))
    assert not data.subjects[0].scored[0][20]
    assert data.subjects[0].scored[0][21:30].any()

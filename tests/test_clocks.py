"""However a file writes and orders its times, the fit gets the same steps."""

import numpy as np
import pandas as pd
import pytest

from pyrocrl.cli import commands, main
from pyrocrl.cli.inputs import SequenceInput
from pyrocrl.io.files import read
from pyrocrl.io.recordings import Layout

VALUES = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)).round(3), columns=["a", "b"])
HOURS = pd.date_range("2022-02-03 19:00", periods=200, freq="h")


class Recorder:
    def fit(self, sequences, sequence=None, time=None):
        self.steps = Layout.learn(sequences, 1, None, sequence, time, None, None)[1].steps


@pytest.fixture
def steps(tmp_path):
    def steps(table, **options):
        table.to_csv(tmp_path / "log.csv", index=False)
        data, model, notes = read(tmp_path / "log.csv", **options), Recorder(), []
        SequenceInput(data, options.get("sequence"), False, options, notes.append).fit(model)
        return model.steps, " ".join(notes)

    return steps


def stamps(start, freq, form="%Y-%m-%d %H:%M:%S", **options):
    return pd.date_range(start, periods=200, freq=freq, **options).strftime(form)


CLOCKS = {
    "day first": {"when": HOURS.strftime("%d/%m/%Y %H:%M")},
    "month first": {"when": HOURS.strftime("%m/%d/%Y %I:%M %p")},
    "short years": {"when": HOURS.strftime("%d.%m.%y %H:%M")},
    "a 13": {"when": stamps("2022-02-03", "D", "%d-%m-%Y")},
    "months": {"when": stamps("2001-01-01", "MS", "%d/%m/%Y")},
    "month names": {"when": stamps("2022-02-03", "D", "%d %b %Y")},
    "date and time": {"Datum": HOURS.strftime("%d/%m/%Y"), "Zeit": HOURS.strftime("%H.%M.%S")},
    "past midnight": {"when": stamps("2022-02-03 23:00", "min", "%H:%M:%S")},
    "offsets": {"when": stamps("2022-10-29", "h", "%Y-%m-%dT%H:%M%z", tz="Europe/London")},
    "clocks go back": {"when": stamps("2022-11-05 20:00", "10min", tz="America/New_York")},
    "whole seconds": {"when": stamps("2022-02-03 10:00:00.7", "300ms")},
    "spreadsheet days": {"when": (44600 + np.arange(200) / 24).round(5)},
    "Unix time": {"when": 1.7e9 + np.arange(200) * 60},
    "numbers": {"time": np.arange(200) / 50},
}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("clock", CLOCKS)
def test_every_clock_gives_the_same_steps(steps, clock, order, named):
    found, notes = steps(VALUES.assign(**CLOCKS[clock])[::order], **({"time": [*CLOCKS[clock]]} if named else {}))
    np.testing.assert_allclose(found.values, VALUES, 1e-6)
    assert found.lengths == [200]
    assert ("newest row comes first" in notes) == (order < 0)


@pytest.mark.parametrize("clock", [name for name in CLOCKS if name not in ("whole seconds", "months")])
def test_an_outage_becomes_missing_steps(steps, clock):
    found, notes = steps(VALUES.assign(**CLOCKS[clock]).drop(range(100, 130)))
    assert np.flatnonzero(~found.present).tolist() == list(range(100, 130))
    assert "skips steps" in notes


def test_a_date_in_three_columns(steps):
    days = pd.date_range("2021-12-01", periods=200)
    table = VALUES.assign(year=days.year, month=days.month, day=days.day).sample(frac=1, random_state=0)
    np.testing.assert_allclose(steps(table, time=["year", "month", "day"])[0].values, VALUES, 1e-6)


@pytest.mark.parametrize("options", [{}, {"features": ["a", "b"]}, {"time": ["t"]}])
def test_shuffled_rows_are_sorted_within_their_sequences(steps, options):
    parts = [part.assign(t=range(100), who=who) for who, part in zip("pq", (VALUES[:100], VALUES[100:]), strict=True)]
    found, notes = steps(pd.concat(part.sample(frac=1, random_state=0) for part in parts), sequence="who", **options)
    np.testing.assert_allclose(found.values, VALUES, 1e-6)
    assert "not in time order" in notes


def test_times_that_give_no_order_are_refused(steps):
    with pytest.raises(ValueError, match="'t' repeats.*--sequence, perhaps 'who'"):
        steps(VALUES.assign(t=np.arange(200) // 2, who=list("pq") * 100), time=["t"])
    with pytest.raises(ValueError, match="'frame' repeats"):
        steps(VALUES.assign(frame=np.arange(200) % 50).sample(frac=1, random_state=0))
    with pytest.raises(ValueError, match="'soon' in row 200"):
        steps(VALUES.assign(t=[*HOURS[:-1], "soon"]), time=["t"])


def test_day_first_dates_in_python():
    (model := Recorder()).fit(VALUES.assign(**CLOCKS["a 13"]).drop(range(5, 9)), time="when")
    assert model.steps.lengths == [200]


def test_results_keep_the_order_and_the_times_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "DERIVED", {"factors.csv": commands.DERIVED["factors.csv"]})
    loud = np.arange(200) >= 120
    table = VALUES.mul(1 + 20 * loud, axis=0).assign(**CLOCKS["date and time"]).sample(frac=1, random_state=0)
    table.to_csv(path := str(tmp_path / "log.csv"), index=False)
    flags = "--method switching --num-regimes 2 --dynamics linear --lags 1 --seed 0 --time Datum,Zeit --out"
    assert main(["fit", path, *flags.split(), str(tmp_path)]) == 0
    assert main(["transform", str(tmp_path), path, "--out", str(tmp_path / "again.csv")]) == 0
    factors, segments = pd.read_csv(tmp_path / "factors.csv"), pd.read_csv(tmp_path / "segments.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "again.csv"), factors)
    assert abs(np.corrcoef(factors["regime"], loud[table.index])[0, 1]) > 0.95
    assert (segments["start_time"].iloc[0], segments["end_time"].iloc[-1]) == (
        "03/02/2022 19.00.00",
        "12/02/2022 02.00.00",
    )

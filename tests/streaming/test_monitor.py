import dataclasses
import errno
import io
import itertools
import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest

from glt_jax import InputError, Monitor
from glt_jax.data.writing import write_csv
from glt_jax.streaming import journal
from tests.support import add_gas


@pytest.fixture(scope="module")
def rows(frame):
    """Three leaks, a lost row, a long gap and a sensor's error."""
    table = frame[:330].drop(index=[60, *range(200, 230)]).drop(columns="label")
    return table.assign(pressure=table.pressure.mask(table.index == 90, -9999))


def format_csv(table):
    write_csv(table, buffer := io.BytesIO())
    return buffer.getvalue()


def run_monitor(model, text, state=None, **settings):
    records = []
    with Monitor(model, state, records.append, **settings) as monitor:
        monitor.follow(io.BytesIO(text if isinstance(text, bytes) else text.encode()))
    return records


def assert_equal_predictions(records, predicted):
    """Compares the last record for each time."""
    actual = pd.DataFrame(records).assign(time=lambda d: pd.to_datetime(d.time))
    actual = actual.drop_duplicates("time", keep="last").sort_values("time", ignore_index=True)
    actual = actual[actual.time >= predicted.time[0]].reset_index(drop=True)[predicted.columns]
    pd.testing.assert_frame_equal(actual.astype(predicted.dtypes), predicted, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def expected(model, rows):
    records = run_monitor(model, format_csv(rows))
    assert sum(np.diff([r["alarm"] or 0 for r in records]) == 1) >= 2
    return records


def test_the_monitor_gives_what_predict_gives(model, rows, expected):
    assert_equal_predictions(expected, model.predict(rows))
    json.dumps(expected, allow_nan=False)


def test_each_pushed_row_gives_its_record_at_once(model, rows, expected):
    monitor = Monitor(model)
    for index, row in rows[:50].iterrows():
        assert monitor.push(row) == [expected[index]]


def to_local_time(table, start, layout="%Y-%m-%d %H:%M"):
    times = table.time - table.time[0] + pd.Timestamp(start, tz="UTC")
    return table.assign(time=times.dt.tz_convert("Europe/Oslo").dt.strftime(layout))


def shift_times(table, seconds):
    return table.assign(time=table.time + pd.to_timedelta(seconds, unit="s"))


def to_long_layout(table):
    melted = table.melt("time", var_name="tag").sort_values("time", kind="stable")
    return melted.assign(quality=np.where(np.arange(len(melted)) % 97, "Good", "Bad"))


OSLO = {"timezone": "Europe/Oslo"}
DIALECTS = {
    "semicolons": (lambda d: d.to_csv(sep=";", decimal=",", lineterminator="\r\n"), {}),
    "titles": (lambda d: "\ufeffSite 4\n\n" + d.to_csv().replace("\n", "\n,TS,ppm\n", 1), {}),
    "text": (lambda d: d.replace(-9999, "I/O Timeout").to_csv(sep="\t"), {}),
    "long": (lambda d: to_long_layout(d).to_csv(), {}),
    "JSON Lines": (lambda d: d.to_json(orient="records", lines=True, date_format="iso"), {}),
    "epoch": (lambda d: d.assign(time=d.time.astype("int64") * 1000).to_csv(), {}),
    "jitter": (lambda d: shift_times(d, np.resize([1, -1, 0], len(d))).to_csv(), {}),
    "another phase": (lambda d: shift_times(d, 127).to_csv(), {}),
    "faster rows": (
        lambda d: (
            pd.concat([shift_times(d, -200), shift_times(d, -100), d]).sort_values("time").to_csv()
        ),
        {},
    ),
    "autumn": (lambda d: to_local_time(d, "2024-10-26 20:00").to_csv(), OSLO),
    "spring": (lambda d: to_local_time(d, "2024-03-30 20:00").to_csv(), OSLO),
    "into an ambiguous date": (
        lambda d: to_local_time(d, "2024-01-31 20:00", "%d/%m/%Y %H:%M").to_csv(),
        {},
    ),
}


@pytest.mark.parametrize(("write", "settings"), DIALECTS.values(), ids=DIALECTS)
def test_a_dialect_streams_as_its_file_reads(model, rows, tmp_path, write, settings):
    (tmp_path / "a.csv").write_bytes(text := write(rows[:100]).encode())
    source = rows[:100] if text.startswith(b"{") else tmp_path / "a.csv"
    predicted = model.predict(source, **settings)
    assert_equal_predictions(run_monitor(model, text, **settings), predicted)


@pytest.mark.parametrize(
    ("make_line", "message"),
    [
        (lambda lines: lines[49], "repeated row"),
        (lambda lines: lines[30], "late rows"),
        (lambda lines: lines[49][:-1] + b"7", "a second value"),
        (lambda lines: b"\xff\x00garbage", "malformed row"),
        (lambda lines: lines[50] + b",7,8", "malformed row"),
        (lambda lines: b'"' + lines[50], "malformed row"),
        (lambda lines: lines[50].replace(b"-01-", b"-31-"), "malformed row"),
        (lambda lines: lines[50].replace(b"Z", b""), "only some rows have a zone"),
        (lambda lines: lines[50].replace(b"2024", b"2099"), "unconfirmed time jump"),
        (lambda lines: lines[90], "unconfirmed time jump"),
    ],
)
def test_a_bad_row_is_reported_and_changes_nothing(
    model, rows, expected, caplog, make_line, message
):
    lines = format_csv(rows).splitlines()
    assert (
        run_monitor(model, b"\n".join([*lines[:50], make_line(lines), *lines[50:59]]))
        == expected[:58]
    )
    assert message in caplog.text


def test_text_for_a_number_is_reported_once(model, rows, caplog):
    run_monitor(model, format_csv(rows[:9].assign(pressure="Bad Input")))
    assert caplog.messages == ["pressure: 'Bad Input' counts as missing. It is not a reading."]


@pytest.mark.parametrize("year", [b"1970", b"2099"])
def test_a_wrong_first_date_loses_no_row(model, rows, expected, year):
    header, *lines = format_csv(rows[:40]).splitlines()
    stray = lines[0].replace(b"2024", year)
    records = run_monitor(model, b"\n".join([header, stray, *lines]))[1:]
    assert [(record["time"], record["forecast"]) for record in records] == [
        (record["time"], record["forecast"]) for record in expected[:40]
    ]


@pytest.mark.parametrize("convert_layout", [lambda d: d, to_long_layout], ids=["wide", "long"])
def test_restarts_lose_and_repeat_nothing(model, rows, tmp_path, convert_layout):
    table, records = convert_layout(rows[:90]), []
    header, *lines = format_csv(table).splitlines()
    for stop in (3, *range(len(lines) // 7, len(lines), len(lines) // 7), len(lines)):
        # Each restart is given some rows that it has had before.
        text = b"\n".join([header, *lines[max(stop - len(lines) // 4, 0) : stop]])
        records += run_monitor(model, text, tmp_path / "state")
    assert records == run_monitor(model, format_csv(table))


def test_a_line_that_was_saved_but_not_delivered_comes_after_the_restart(
    model, rows, expected, tmp_path
):
    records, onset = [], next(r for r in expected if r["alarm"])

    def fail_at_onset(record):
        if record == onset:
            raise BrokenPipeError
        records.append(record)

    with pytest.raises(BrokenPipeError), Monitor(model, tmp_path / "s", fail_at_onset) as monitor:
        monitor.follow(io.BytesIO(format_csv(rows)))
    assert records + run_monitor(model, format_csv(rows), tmp_path / "s") == expected


def test_the_command_flushes_each_line_and_survives_a_kill(run, rows, expected, tmp_path):
    command = [
        sys.executable,
        "-m",
        "glt_jax",
        "monitor",
        f"--model={run}",
        f"--state={tmp_path}/s",
    ]
    header, *lines = format_csv(rows).splitlines(keepends=True)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
    with subprocess.Popen(command, bufsize=0, **pipes) as first:
        first.stdin.write(header)
        output_lines = []
        for line in lines[:50]:
            first.stdin.write(line)
            output_lines.append(first.stdout.readline())
        first.stdin.write(b"".join(lines[50:]))
        output_lines += [first.stdout.readline() for _ in range(20)]
        first.kill()
        output_lines += first.stdout.readlines()
    remaining_lines = subprocess.check_output(command, input=format_csv(rows)).splitlines(
        keepends=True
    )
    # A kill between a line and its count gives that one line again.
    records = list(
        map(json.loads, output_lines + remaining_lines[remaining_lines[:1] == output_lines[-1:] :])
    )
    assert_equal_predictions(
        records, pd.DataFrame(expected).assign(time=lambda d: pd.to_datetime(d.time))
    )


def test_another_models_state_is_rejected_unchanged(model, rows, tmp_path):
    path = tmp_path / "state"
    with Monitor(model, path) as monitor:
        monitor.push(rows.iloc[0])
        with pytest.raises(InputError, match="Another monitor"):
            Monitor(model, path)
    saved = json.loads(path.read_text())
    for text, cause in (
        (json.dumps(saved | {"model_sha256": "0"}), "another model"),
        (json.dumps(saved | {"format_version": 99}), "newer"),
        ("time,concentration", "not a state"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            Monitor(model, path)
        assert path.read_text() == text


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda d: d.drop(columns="pressure"), "needs the columns 'pressure'"),
        (lambda d: d.rename(columns={"time": "when"}), "no column 'time'"),
        (lambda d: d.assign(time=d.time.dt.strftime("%d/03/%Y %H:%M")), "data.date_order"),
        (lambda d: d.assign(time="soon"), "No row"),
    ],
)
def test_a_stream_that_needs_a_setting_stops_the_monitor(model, rows, corrupt, cause):
    with pytest.raises(InputError, match=cause):
        run_monitor(model, format_csv(corrupt(rows[:30])))


def push_rows(monitor, table):
    return [record for row in table.to_dict("records") for record in monitor.push(row)]


def sort_by_arrival(table, delays):
    return table.iloc[np.argsort(table.time + pd.to_timedelta(delays, "min"), kind="stable")]


def test_rows_up_to_an_hour_late_end_with_what_predict_gives(model, rows):
    table = to_long_layout(rows[:100])
    delays = np.random.default_rng(0).uniform(0, 60, len(table))
    records = run_monitor(model, format_csv(sort_by_arrival(table, delays)))
    assert_equal_predictions(records, model.predict(table))
    times = pd.Series([record["time"] for record in records])
    assert [record["revised"] for record in records] == times.duplicated().tolist()


@pytest.mark.parametrize(
    "offset", ["-30min", "-3h", "1min", "2h"], ids=["late", "too late", "mid-step", "after a gap"]
)
def test_a_dangerous_reading_alarms_as_it_arrives(model, clean_frame, offset):
    table = clean_frame[:50].drop(columns="label").melt("time", var_name="tag").sort_values("time")
    monitor = Monitor(model)
    assert not any(record["alarm"] for record in push_rows(monitor, table))
    row = {"time": table.time.max() + pd.Timedelta(offset) + pd.Timedelta("7s"), "value": 1e6}
    records = monitor.push(row | {"tag": "concentration"})
    assert "over_range" in [record["alarm_rule"] for record in records]


@pytest.mark.parametrize(
    ("wrong_rows", "offset"),
    [
        (slice(40, 41), "3D"),
        (slice(40, 49), "365D"),
        (slice(40, None), "-8000D"),
        (slice(40, None), "-1h"),
    ],
)
def test_monitoring_continues_through_wrong_dates_and_a_restart(
    model, clean_frame, tmp_path, wrong_rows, offset
):
    table = add_gas(clean_frame[:70], 1e4 * (clean_frame.index[:70] >= 60))
    table.loc[wrong_rows, "time"] += pd.Timedelta(offset)
    run_monitor(model, format_csv(table[:45]), tmp_path / "state")
    records = run_monitor(model, format_csv(table[45:]), tmp_path / "state")[-15:]
    assert (
        pd.to_datetime([record["time"] for record in records]).tolist() == table.time[-15:].tolist()
    )
    assert [record["alarm"] for record in records[:5] + records[-7:]] == [0] * 5 + [1] * 7


def test_old_timestamps_at_real_time_speed_are_not_a_replay(
    model, clean_frame, tmp_path, monkeypatch
):
    run_monitor(model, format_csv(clean_frame[:60]), tmp_path / "state")
    wall_seconds, records = 0, []
    monkeypatch.setattr(time, "monotonic", lambda: wall_seconds)
    with Monitor(model, tmp_path / "state") as monitor:
        assert push_rows(monitor, clean_frame[:20]) == []
        for row in clean_frame[20:30].to_dict("records"):
            wall_seconds += 300
            records += monitor.push(row)
    assert records[-1]["time"] == "2024-01-01T02:25:00Z"


def test_a_silent_feed_is_reported_once_a_step_and_keeps_its_alarm(model, clean_frame, monkeypatch):
    wall_seconds, records = 0, []
    monkeypatch.setattr(time, "monotonic", lambda: wall_seconds)
    monitor = Monitor(model)
    (last,) = push_rows(monitor, add_gas(clean_frame[:1], 1e6))
    for wall_seconds in range(0, 14 * 300, 100):  # noqa: B007
        records += monitor.check_clock()
    assert [(record["time"], record["status"], record["alarm"]) for record in records] == [
        ("2024-01-01T01:00:00Z", "silent_feed", 1),
        ("2024-01-01T01:05:00Z", "silent_feed", 1),
    ]
    assert list(records[0]) == list(last) and records[0]["forecast"] is None


def test_follow_reports_silence_while_it_waits_for_input(model, clean_frame):
    read_end, write_end = os.pipe()
    is_reported = threading.Event()
    fast_model = dataclasses.replace(model, step=10_000)

    def deliver(record):
        if record["status"] == "silent_feed" and not is_reported.is_set():
            is_reported.set()
            os.close(write_end)

    os.write(write_end, format_csv(clean_frame[:1]))
    with os.fdopen(read_end, "rb") as stream:
        Monitor(fast_model, deliver=deliver).follow(stream)
    assert is_reported.is_set()


def test_a_full_disk_loses_no_record(model, rows, expected, tmp_path, monkeypatch, caplog):
    records, is_full = [], False

    def check_space():
        if is_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    open_atomic = journal.open_atomic
    monkeypatch.setattr(journal, "open_atomic", lambda path: check_space() or open_atomic(path))
    with Monitor(
        model, tmp_path / "state", lambda r: check_space() or records.append(r)
    ) as monitor:
        for index, row in enumerate(rows[:30].to_dict("records")):
            is_full = 10 <= index < 20
            monitor.push(row)
    assert records + run_monitor(model, format_csv(rows[:40]), tmp_path / "state") == expected[:40]
    assert len([message for message in caplog.messages if "No space left" in message]) == 2


def test_a_state_is_strict_json_with_one_lock_behind_any_link(model, rows, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "state")
    with Monitor(model, tmp_path / "state") as monitor:
        push_rows(monitor, rows[:30].assign(pressure=np.nan))
        with pytest.raises(InputError, match="Another monitor"):
            Monitor(model, tmp_path / "link")
    json.loads((tmp_path / "state").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("seed", range(6))
def test_high_gas_alarms_and_clean_air_does_not_in_any_faulty_feed(
    model, clean_frame, tmp_path, seed
):
    """Twice the training maximum is in alarm by its 30th reading, the level rule's longest tier."""
    rng = np.random.default_rng(seed)
    onset = int(rng.integers(30, 60))
    excess = 2 * model.training_range.maximum[0] * (clean_frame.index[:120] >= onset)
    table = add_gas(clean_frame[:120], excess)[["time", *model.roles.channels]]
    table = table.astype({"valve": float})
    for start in rng.integers(0, 100, 2):
        table = table.drop(index=range(start, start + rng.integers(1, 15)), errors="ignore")
    for name in rng.choice(model.roles.channels[1:], 2, replace=False):
        table.loc[rng.integers(100) :, name] = rng.choice([np.nan, 0, 1e29])
    feed = table.melt("time", var_name="tag")
    feed = pd.concat([feed, feed.sample(frac=0.1, random_state=seed)])
    feed = sort_by_arrival(feed, rng.uniform(0, rng.choice([1, 15, 60]), len(feed)))

    records, restarts = [], [0, *sorted(rng.integers(1, len(feed), 2)), len(feed)]
    for start, stop in itertools.pairwise(restarts):
        records += run_monitor(
            model, format_csv(feed[max(start - 20, 0) : stop]), tmp_path / "state"
        )
    with Monitor(model, tmp_path / "state") as monitor:
        records += monitor.finish()
    assert_equal_predictions(records, model.predict(table))
    emitted = pd.DataFrame(records).assign(time=lambda d: pd.to_datetime(d.time))
    assert not emitted.alarm[emitted.time < clean_frame.time[onset]].eq(1).any()
    final = emitted.drop_duplicates("time", keep="last")
    assert final.alarm[final.time >= table.time[table.index >= onset].iloc[29]].eq(1).all()

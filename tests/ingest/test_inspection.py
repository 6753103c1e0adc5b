"""``glt inspect`` describes a file, and suggests settings with which it is read."""

import shlex

import pytest

from glt_jax import cli, read


def run_inspect(path, capsys, *flags):
    assert cli.main(["inspect", f"--data={path}", *flags]) == 0
    return capsys.readouterr().out.splitlines()


def test_report_has_the_dialect_the_columns_and_the_skipped_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text(
        "Site 4\nDate;Time;CH4 (ppm);RH\n"
        "13/03/2024;10:00;2,5;50\n13/03/2024;10:01;-7999;50\n13/03/2024;10:02;3,5;50\n13/03"
    )
    assert run_inspect("a.csv", capsys) == [
        "a.csv: text, delimited by semicolons, decimal mark ',', day-first dates.",
        "  3 of 6 lines are rows of readings. The others: 1 preamble (line 1), 1 header (line 2), "
        "1 truncated (line 6).",
        "Read 3 rows, 2024-03-13T10:00:00 to 2024-03-13T10:02:00, every 1min.",
        "  CH4 (ppm)  concentration in ppm; 1 missing: 1 -7999; 2.5 to 3.5, median 3",
        "Columns in the file: 'CH4 (ppm)', 'RH'.",
        "Guessed from the column names, so check them: data.time, data.concentration.",
        "To train:",
        "  glt train --config=full --config.data.path=a.csv --config.data.time=Date,Time "
        "--config.data.concentration='CH4 (ppm)' --config.data.date_order=day "
        "--config.data.inject_leaks=true",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "# year month day ch4 ch4_sd\n2024 3 13 2.5 0.1\n2024 3 14 3.5 0.1\n",
        '"Time, UTC","CO2, ppm"\n2024-03-13,2.5\n2024-03-14,3.5\n',
        ",methane\n2024-03-13,2.5\n2024-03-14,3.5\n",
        "_time,_field,_value\n2024-03-13,CH4,2.5\n2024-03-13,RH,50\n2024-03-14,CH4,3.5\n",
    ],
)
def test_suggested_settings_read_the_file(tmp_path, capsys, text):
    (tmp_path / "a.txt").write_text(text)
    flags = shlex.split(run_inspect(tmp_path / "a.txt", capsys)[-1])[3:-1]
    frame = read(**dict(flag.removeprefix("--config.data.").split("=") for flag in flags))
    assert frame.time.dt.day.tolist() == [13, 14]
    assert frame.iloc[:, 1:].to_numpy().tolist() == [[2.5], [3.5]]

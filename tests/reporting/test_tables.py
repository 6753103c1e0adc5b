import re

import pandas as pd
import pytest

from glt_jax.reporting.tables import SeedTable


def parse_markdown_table(markdown):
    """Returns the cells of the header and of each row, split at unescaped pipes."""
    header, _, *rows = [line for line in markdown.splitlines() if line.startswith("|")]
    return [
        [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in [header, *rows]
    ]


@pytest.fixture
def table():
    rows_by_method = {
        "a": [{"F1": 0.5, "n": 17, "MAE": 0.25}, {"F1": 0.7, "n": 17, "MAE": 0.25}],
        "b": [{"F1": None, "n": 3000, "MAE": 0.5}],
        "no scores": [{}],
    }
    return SeedTable("Title", rows_by_method)


def test_markdown_has_formatted_means_and_standard_deviations(table):
    assert parse_markdown_table(table.format_markdown()) == [
        ["", "F1", "n", "MAE"],
        ["a", "0.600 ± 0.141", "17", "0.250"],
        ["b", "-", "3,000", "0.500"],
    ]


def test_files_have_the_statistics_and_the_note(table, tmp_path):
    table.write_files(tmp_path / "scores", "A note.")
    row = pd.read_csv(tmp_path / "scores.csv", index_col="method").loc["a"]
    assert row[["F1", "F1 sd", "seeds"]].tolist() == pytest.approx([0.6, 0.02**0.5, 2])
    assert (tmp_path / "scores.md").read_text().endswith("|\n\nA note.\n")


def test_user_text_is_escaped_in_markdown_and_unchanged_in_csv(tmp_path):
    heading = "class <b>|*x*\n_y_ F1"
    table = SeedTable("Title", {"1e3": [{heading: 1}]})
    table.write_files(tmp_path / "scores", "Data: site_a/*.csv")
    markdown = (tmp_path / "scores.md").read_text()
    assert parse_markdown_table(markdown) == [["", r"class \<b\>\|\*x\* \_y\_ F1"], ["1e3", "1"]]
    assert r"Data: site_a/\*.csv" in markdown
    assert heading in pd.read_csv(tmp_path / "scores.csv")

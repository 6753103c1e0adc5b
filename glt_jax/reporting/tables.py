"""Tables of means and standard deviations over seeds, as Markdown and CSV."""

import re
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from tabulate import tabulate

from glt_jax.data.writing import write_csv
from glt_jax.files import open_atomic
from glt_jax.reporting.columns import ScoreRow, format_number

# Characters with an inline meaning. An underscore between two letters or digits has none.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])")


class SeedTable(NamedTuple):
    """The scores of several methods, each with one or more seeds.

    Attributes:
        title: The table's heading.
        rows_by_method: A row for each seed, by method title. Methods without scores are omitted
            from the output.
    """

    title: str
    rows_by_method: dict[str, list[ScoreRow]]

    def format_markdown(self) -> str:
        """Returns the title and a table of each score's mean ± standard deviation."""
        groups = self._group_by_method()
        means = groups.mean()
        deviations = groups.std()
        rows = []
        for method in means.index:
            cells = map(_format_cell, means.loc[method], deviations.loc[method])
            rows.append([_escape_markdown(method), *cells])
        table = tabulate(
            rows,
            headers=["", *map(_escape_markdown, means.columns)],
            tablefmt="pipe",
            disable_numparse=True,
            colglobalalign="right",
            colalign=["left"],
        )
        return f"### {self.title}\n\n{table}\n"

    def write_files(self, stem: Path, note: str) -> None:
        """Writes ``<stem>.csv``, and ``<stem>.md`` with the plain text ``note`` at its end."""
        groups = self._group_by_method()
        statistics = groups.mean().join(groups.std().add_suffix(" sd")).assign(seeds=groups.size())
        with open_atomic(stem.with_suffix(".csv")) as file:
            write_csv(statistics.reset_index(names="method"), file)
        with open_atomic(stem.with_suffix(".md")) as file:
            file.write(f"{self.format_markdown()}\n{_escape_markdown(note)}\n".encode())

    def _group_by_method(self) -> pd.api.typing.DataFrameGroupBy:
        frames = {
            method: pd.DataFrame(rows, dtype=float)
            for method, rows in self.rows_by_method.items()
            if rows[0]
        }
        return pd.concat(frames).groupby(level=0, sort=False)


def _escape_markdown(text: str) -> str:
    """Returns one line of Markdown that renders as ``text``, which may come from a user's file."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.splitlines()))


def _format_cell(mean: float, deviation: float) -> str:
    if pd.isna(mean):
        return "-"
    if pd.isna(deviation) or deviation == 0:
        return format_number(mean)
    # The offset makes an integral mean print with decimals, which the deviation then also gets.
    mean_text = format_number(mean + 1e-9)
    _, _, decimals = mean_text.partition(".")
    return f"{mean_text} ± {deviation:,.{len(decimals)}f}"

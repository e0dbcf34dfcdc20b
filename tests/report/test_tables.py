import pytest

from raydata_stats.report.tables import Table

TABLE = Table(["", "p95", "Max"], [["[red]a[/] :cat:", "1", "22"], ["漢字\x1b\n", "4,444", "-"]])


@pytest.mark.parametrize("environment", [{}, {"COLUMNS": "5", "FORCE_COLOR": "1", "TERM": "dumb"}])
def test_names_stay_text_and_columns_line_up_on_any_terminal(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert str(TABLE).split("\n") == [
        "                   p95  Max",
        "[red]a[/] :cat:      1   22",
        "漢字\\x1b\\n       4,444    -",
    ]


def test_a_column_is_dropped_only_if_the_table_is_too_wide():
    assert TABLE.fitted(27).header == ["", "p95", "Max"]
    assert TABLE.fitted(26).header == ["", "Max"]

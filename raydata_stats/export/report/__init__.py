"""The report: one HTML file with no script, which loads nothing."""

from raydata_stats.export.report.page import render_report

__all__ = ["render_report"]

"""One self-contained HTML page about a quantized model."""

from embpack.evaluation.report.page import check_report_path, write_report

__all__ = ["check_report_path", "write_report"]

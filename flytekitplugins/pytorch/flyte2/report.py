"""Publishes the run report as a tab of Flyte 2's report."""

from pathlib import Path

from flyte import storage
from flyte.report import Report
from flyte.syncify import syncify

from ..job_context import ReportTabs
from ..report.publisher import TAB_TITLE


class ReportTabSink:
    """A `ReportSink`. The tab is in the task's own `Report`, so `flyte.report.flush()` includes it."""

    def __init__(self, report: Report, output_path: str) -> None:
        self._report, self._path = report, f"{output_path}/report.html"

    def add_report_tab(self) -> None:
        self._report.tabs = {TAB_TITLE: self._report.get_tab(TAB_TITLE), **self._report.tabs}

    def set_report_html(self, html: str) -> None:
        self._report.get_tab(TAB_TITLE).replace(html)

    def render_page(self, extra_tabs: ReportTabs) -> str:
        report = Report(self._report.name)
        report.tabs = {}
        add_tabs(report, [*list_tabs(self._report), *extra_tabs])
        page = report.get_final_report()
        return page if isinstance(page, str) else page.data  # In a notebook it is IPython's `HTML`.

    def upload_page(self, page: Path) -> None:
        syncify(storage.put_stream)(page.read_bytes(), to_path=self._path, attributes={"Content-Type": "text/html"})


def list_tabs(report: Report) -> ReportTabs:
    return [(name, tab.get_html()) for name, tab in list(report.tabs.items()) if tab.content]


def add_tabs(report: Report, tabs: ReportTabs) -> None:
    for title, html in tabs:
        report.get_tab(title).replace(html)

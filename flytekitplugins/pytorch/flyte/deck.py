"""Publishes the run report as a Flyte deck. `tests/unit/test_private_names.py` lists the private names used here."""

from pathlib import Path
from typing import Any

from flytekit import Deck, ExecutionParameters, FlyteContext
from flytekit.deck.deck import DECK_FILE_NAME, _get_deck
from flytekit.utils.asyn import loop_manager

from ..job_context import ReportTabs
from ..report.publisher import TAB_TITLE
from ..storage import has_protocol


class _ReportDeck(Deck):
    def set_html(self, html: str) -> None:
        self._html = html


class DeckSink:
    """A `ReportSink`. The report is one of the task's decks, so flytekit's uploads and `Deck.publish()` include it."""

    def __init__(self, context: FlyteContext) -> None:
        self._file_access, self._params = context.file_access, context.user_space_params
        self._deck = _ReportDeck(TAB_TITLE, auto_add_to_deck=False)

    def add_report_tab(self) -> None:
        decks = self._params.decks  # All tasks of a local workflow share this list.
        decks[:] = [self._deck, *(deck for deck in decks if deck.name != TAB_TITLE)]

    def set_report_html(self, html: str) -> None:
        self._deck.set_html(html)

    def render_page(self, extra_tabs: ReportTabs) -> str:
        # `Deck.publish()` would leave a new directory behind on each call, and needs the calling thread's context.
        builder = self._params.builder()
        builder.decks = [
            *self._params.decks,
            *(Deck(title, html, auto_add_to_deck=False) for title, html in extra_tabs),
        ]
        return _get_deck(builder.build(), ignore_jupyter=True)

    def upload_page(self, page: Path) -> None:
        content_type: dict[str, Any] = {"ContentType": "text/html", "content_type": "text/html"}  # For S3 and for GCS.
        if has_protocol(self._file_access.get_filesystem_for_path(get_deck_path(self._params)), "abfs"):
            from azure.storage.blob import ContentSettings

            content_type = {"content_settings": ContentSettings("text/html")}
        # Unlike `put_data`, `_put` adds no row to flytekit's timeline deck.
        loop_manager.run_sync(self._file_access._put, str(page), get_deck_path(self._params), **content_type)


def get_deck_path(params: ExecutionParameters) -> str:
    return f"{params.output_metadata_prefix}/{DECK_FILE_NAME}"

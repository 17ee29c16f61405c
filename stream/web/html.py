"""Renders the live page, the backtest report and the incident page from one template."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import jinja2
import msgspec

_SHARED_SCRIPTS = "format.js", "navigation.js", "fleet.js", "plots.js", "device.js"


@cache
def load_plotly_script() -> str:
    # Imported on first use, so that it does not slow the startup of every command.
    from plotly.offline import get_plotlyjs

    return get_plotlyjs()


def render_live_page(title: str) -> str:
    return _render_page(title, [_read_assets(*_SHARED_SCRIPTS, "live.js")], "live")


def render_report_page(title: str, report_view: dict[str, Any]) -> str:
    """Return a self-contained page that embeds `report_view` and makes no network request."""
    scripts = [load_plotly_script(), _read_assets(*_SHARED_SCRIPTS, "report.js")]
    return _render_page(title, scripts, "backtest", report_view)


def render_incident_page(title: str, incident_view: dict[str, Any]) -> str:
    """Return a self-contained page with the plots of one incident."""
    scripts = [load_plotly_script(), _read_assets(*_SHARED_SCRIPTS, "incident.js")]
    return _render_page(title, scripts, "incident", incident_view)


def _read_assets(*names: str) -> str:
    """Return the concatenated text of the named files in assets/."""
    return "".join((files("stream.web") / "assets" / name).read_text("utf-8") for name in names)


def _render_page(
    title: str,
    scripts: list[str],
    kind: Literal["live", "backtest", "incident"],
    view: dict[str, Any] | None = None,
) -> str:
    """Return a page whose Content Security Policy allows no inline script except `scripts`."""
    digests = [hashlib.sha256(script.encode()).digest() for script in scripts]
    return jinja2.Template(_read_assets("page.html"), autoescape=True).render(
        title=title,
        stylesheet=_read_assets("page.css"),
        scripts=scripts,
        script_digests=[base64.b64encode(digest).decode() for digest in digests],
        kind=kind,
        report_json=view and msgspec.json.encode(view).decode(),
    )

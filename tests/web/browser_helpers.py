"""Data, gestures and assertions that the tests of the live page and of the report share."""

import numpy as np
from playwright.sync_api import expect

from stream.batches.results import PipelineResults
from testkit.batches import make_alert, make_scored_batch

expect.set_options(timeout=30_000)

PHONE_OPTIONS = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
DEVICE_NAMES = [
    "</script><script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "it's\nsplit & #?name=%41",
    "=cmd()",
    "__proto__",
    "x" * 250,
]
CHANNEL_NAMES = ['<a href="/away">temp</a>', "&amp; {{ 7 * 7 }}"]


def make_markup_results():
    values = np.random.default_rng(0).normal(size=(50, len(DEVICE_NAMES), 2))
    batch = make_scored_batch(
        values, score=np.linspace(3, 0.1, len(DEVICE_NAMES)), device_names=DEVICE_NAMES
    )
    return PipelineResults([batch], [make_alert(DEVICE_NAMES[0], channel=CHANNEL_NAMES[0])])


def assert_names_render_as_text(browser_page):
    expect(browser_page.locator("#detail")).to_contain_text(
        f"{DEVICE_NAMES[0]}: anomaly in {CHANNEL_NAMES[0]}"
    )
    assert browser_page.locator("#ranking .name").all_text_contents() == DEVICE_NAMES
    for index, name in enumerate(DEVICE_NAMES):
        browser_page.locator("#ranking button").nth(index).click()
        expect(browser_page.locator("#device")).to_have_text(name)
    expect(browser_page.locator("#plots .annotation-text").nth(2)).to_have_text(CHANNEL_NAMES[1])
    assert browser_page.locator("#plots .annotation-text").nth(1).text_content() == CHANNEL_NAMES[0]
    assert browser_page.locator("img, a").count() == 0
    assert browser_page.locator("#plots .js-line").count() >= 5
    assert browser_page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def get_x_range(page):
    return page.evaluate("getElement('plots').layout.xaxis.range")


def swipe_up(page, x, y):
    session = page.context.new_cdp_session(page)
    events = [("touchStart", 0), *(("touchMove", step) for step in range(1, 9))]
    for event_type, step in events:
        points = [{"x": x + 5 * step, "y": y - 25 * step}]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

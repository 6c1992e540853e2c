"""The report in a real browser. REPORT_SHOTS names a folder for screenshots."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import tp_plan

SECTIONS = ["recommendation", "launch", "candidates", "timeline", "memory", "block"]
HOSTILE = "<img src=x onerror=alert(1)></script><!-- /* DATA */"


def small():
    plan = tp_plan.plan("llama-tiny", "cpu:2", seq_len=32, tp=2)
    return tp_plan.report(plan, tp_plan.run(plan, steps=3))


def small_serving():
    plan = tp_plan.plan("llama-tiny", "cpu:2", task="infer", batch=4, pp=2)
    return tp_plan.report(plan, tp_plan.run(plan))


def of(*job, **options):
    return lambda: tp_plan.report(tp_plan.plan(*job, **options))


REPORTS = {
    "small": small,
    "small-serving": small_serving,
    "one-device": of(Path(__file__).parents[2] / "examples/mlp.json", "h100:1"),
    "pipelined": of("llama-3-70b", "h100:64", target="megatron", global_batch=64),
    "experts": of("deepseek-v2-lite", "h100:16", tp=2, ep=4, pp=2),
    "serving": of("qwen2.5-72b", "h100:8", task="infer", max_token_time="30ms"),
    "largest": of("llama-3.1-405b", "h100:16384", pp=16),
}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_report(browser, tmp_path):
    complaints = []

    def opened(report):
        path = tmp_path / "report.html"
        report.save(path)
        page = browser.new_page(offline=True, viewport={"width": 1120, "height": 900})
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda sent: sent.url == path.as_uri() or complaints.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield opened
    assert complaints == []


@pytest.mark.parametrize("name", REPORTS)
def test_every_section_is_drawn(open_report, name):
    page = open_report(REPORTS[name]())
    sections = SECTIONS + ["measured"] * name.startswith("small")
    assert [each.get_attribute("id") for each in page.locator("section").all()] == sections
    for index in range(page.locator("#block option").count())[::-1]:
        page.select_option("#block select", index=index)
        assert page.locator("#block rect").count() > 0
    page.reload()
    drawn = page.locator("main").inner_html()
    assert not [word for word in ("NaN", "undefined", "Infinity", "null") if word in drawn]
    assert len(page.content()) < 5e6

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        if folder := os.environ.get("REPORT_SHOTS"):
            page.screenshot(path=f"{folder}/{name}-{scheme}.png", full_page=True)
    assert len(backgrounds) == 2


@pytest.mark.parametrize("disaggregate", [None, False, True])
def test_a_plan_under_a_load_shows_its_front(open_report, disaggregate):
    plan = tp_plan.plan(
        "llama-3-70b", "h100:16", task="serve", max_token_time="30ms", disaggregate=disaggregate
    )
    page = open_report(tp_plan.report(plan))
    sections = [each.get_attribute("id") for each in page.locator("section").all()]
    assert sections == ["recommendation", "front", "candidates", "engines", "launch"]
    assert page.locator("#front polyline").count() == 2
    assert page.locator("#front circle").count() > 8
    assert page.locator("#candidates .chosen").count() == 1
    drawn = page.locator("section:not(#launch)").all_inner_texts()
    assert not [word for word in ("NaN", "undefined", "Infinity", "null") if word in str(drawn)]
    if folder := os.environ.get("REPORT_SHOTS"):
        page.screenshot(path=f"{folder}/load-{disaggregate}.png", full_page=True)


def test_the_timeline_zooms_and_names_what_is_pointed_at(open_report):
    page = open_report(REPORTS["pipelined"]())
    canvas = page.locator("#timeline canvas")
    whole = canvas.screenshot()
    canvas.hover(position={"x": 168, "y": 30})
    expect(page.locator(".readout")).to_contain_text("forward · micro-batch")
    page.mouse.wheel(0, -800)
    expect(canvas).to_have_attribute("data-zoom", re.compile(r"^7\.3"))
    assert canvas.screenshot() != whole
    page.get_by_text("Whole step").click()
    expect(canvas).to_have_attribute("data-zoom", "1")


def test_names_stay_plain_text(open_report):
    cluster = {"name": HOSTILE, "preset": "h100", "devices": 2}
    page = open_report(tp_plan.report(tp_plan.plan("gpt2", cluster)))
    assert page.locator("h1").inner_text() == f"gpt2 on {HOSTILE} with native"
    assert page.locator("img").count() == 0

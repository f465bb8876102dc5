"""Open the pages that `burnish ui` links to, in headless Chromium."""

import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright
from workspaces import SHORT_CHAIN

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PATIENCE = 120_000  # milliseconds


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1800, "height": 900})
        page.set_default_timeout(PATIENCE)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        yield page
        browser.close()


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_printed_link_opens_on_the_main_metric_and_the_settings_that_differ(shell, page):
    shell.write("params/toy.yaml", SHORT_CHAIN + "  eval: {kind: toy-eval, models: [sft]}\n")
    shell("burnish", "run", "--set", "sft.beta=0.625")
    ui = shell.start("burnish", "ui", PYTHONUNBUFFERED="1")
    try:
        link = ui.stdout.readline().removeprefix("MLflow: ").strip()
        assert link in shell("burnish", "run", "--set", "sft.beta=0.7351")
        page.goto(link)
        for text in ("0.625", "0.735", "0.7351", "sft.beta 0.625 → 0.7351"):
            expect(page.get_by_role("gridcell", name=text, exact=True).first).to_be_visible(timeout=PATIENCE)
        headers = " ".join(page.get_by_role("columnheader").all_inner_texts())
        assert "candidate/test/accuracy" in headers and "stages.sft.beta" in headers
        assert "seed" not in headers

        page.goto(f"{link.partition('#')[0]}#/runs/{shell.runs('sft')[0].info.run_id}")  # as a Prefect task links
        expect(page.get_by_text("Fitted sft.").first).to_be_visible(timeout=PATIENCE)
    finally:
        ui.send_signal(signal.SIGINT)
    shell.finish(ui)

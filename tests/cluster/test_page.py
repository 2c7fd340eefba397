import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import SMOL

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
def test_the_page_chats_and_shows_who_holds_which_layers(lab, smol):
    attic, _ = lab.start_cluster("--spread", "--offline", "--api-key", "k", **{"attic": "2GB", "<i>desk</i>": "1GB"})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(extra_http_headers={"X-Forwarded-For": "192.0.2.1"})  # as from another device
        errors, hosts = [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        page.goto(attic.url)
        page.get_by_label("API key").fill("k")
        page.get_by_role("button", name="Use key").click()
        expect(page.get_by_label("Cluster")).to_contain_text("<i>desk</i>")

        message = page.get_by_label("Message")
        page.get_by_label("Model").fill("org/absent")
        message.fill("What is the capital of France?")
        message.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("offline")
        expect(message).to_have_value("What is the capital of France?")

        page.get_by_label("Model").fill(f"{SMOL}:q8")
        message.press("Enter")
        expect(page.locator(".assistant")).to_contain_text("Paris", timeout=120_000)
        first, end = attic.layers(f"{SMOL}:q8")["<i>desk</i>"]
        expect(page.get_by_label("Cluster")).to_contain_text(f"<i>desk</i>: layers {first}–{end - 1}", timeout=30_000)
        assert not errors and hosts == {attic.url.split("/")[2]}

"""The server's page, in a browser."""

import shutil

import pytest
from helpers import tone
from playwright.sync_api import expect, sync_playwright
from servers import LONG, SPEECH, samples_of, serving, wait_until

from audex_jax.audio.writing import write_audio

pytestmark = [
    pytest.mark.ci_only,
    pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH"),
]
FAKE_MICROPHONE = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]


@pytest.fixture
def page():
    with sync_playwright() as driver:
        path = shutil.which("chromium")
        page = driver.chromium.launch(executable_path=path, args=FAKE_MICROPHONE).new_page()
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        yield page


def speak(page):
    with page.expect_request(f"**{SPEECH}") as sent:
        page.get_by_role("button", name="Speak").click()
    return sent.value.post_data_json


def test_takes_are_kept_with_their_settings(page, nano):
    text, settings = (
        "<b>Hello</b> there.",
        {"cfg_scale": 1.5, "temperature": 0.3, "seed": 2**63 + 1},
    )
    with serving(nano, api_key="sesame", batch=2) as http:
        page.goto(str(http.base_url))
        for name, value in settings.items():
            page.locator(f"#{name}").fill(str(value))
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("Text").fill(text)
        expect(page.locator("#count")).to_have_text("19 of 4,096 characters")
        assert settings.items() <= speak(page).items()
        expect(page.get_by_role("listitem")).to_contain_text(f"1. {text}")
        expect(page.get_by_role("listitem")).to_contain_text(f"temperature 0.3 · seed {2**63 + 1}")
        expect(page.get_by_role("button", name="Speak")).to_be_focused()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        samples, _ = samples_of(download.value.path().read_bytes())
        assert len(samples) == len(nano.speak(text, **settings).audio)

        page.get_by_label("Text").fill(LONG)
        speak(page)
        wait_until(http, running=1)
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#status")).to_have_text("Cancelled.")
        wait_until(http, running=0)

        page.get_by_label("Text").fill("...")
        speak(page)
        expect(page.locator("#status")).to_contain_text("no letter or digit")
        for answer, message in (
            (lambda route: route.fulfill(status=502, body="<html>"), "did not answer properly"),
            (lambda route: route.abort(), "cannot be reached"),
            (lambda route: route.fulfill(headers={"X-Flags": "silent"}), "The audio is silent."),
        ):
            page.route(f"**{SPEECH}", answer, times=1)
            speak(page)
            expect(page.locator("#status")).to_contain_text(message)
        expect(page.get_by_role("listitem")).to_have_count(2)


def test_a_voice_is_uploaded_or_recorded(page, model, tmp_path):
    def briefly(route):
        route.continue_(post_data=route.request.post_data_json | {"max_steps": 12, "min_steps": 12})

    with serving(model("higgs/tiny"), batch=1) as http:
        page.goto(str(http.base_url))
        page.route(f"**{SPEECH}", briefly)
        page.get_by_label("Voice").select_option(label="Record or upload a clip…")
        clip = write_audio(tmp_path / "mine.wav", tone(0.5), 24_000)
        page.get_by_label("Audio file").set_input_files(clip)
        uploaded = speak(page)["ref_audio"]
        expect(page.get_by_role("listitem")).to_contain_text("voice mine.wav")
        expect(page.locator("#status")).to_contain_text("cut off")
        page.get_by_role("button", name="Record").click()
        stop = page.get_by_role("button", name="Stop recording")
        stop.wait_for()
        page.wait_for_timeout(1500)
        stop.click()
        expect(page.locator("#record")).to_have_text("Record")
        assert speak(page)["ref_audio"] != uploaded
        expect(page.get_by_role("listitem").first).to_contain_text("voice recorded")

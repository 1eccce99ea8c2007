"""The pages in Chromium."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from fundus.imaging.phantom.camera import draw
from tests.helpers import QUICK, encode_image, get_table_overrides, read_text_table, run_cli
from tests.serving import GRADERS, copy_images, create_client, run_server, submit_grading

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH, or CHROMIUM")
expect.set_options(timeout=60_000)


@pytest.fixture
def open_page():
    """Yield a function that opens a tab. The test fails on a script error or a cross-origin request."""
    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])

        def open_tab(address):
            page, origin = browser.new_page(viewport={"width": 1366, "height": 768}), address.split("?")[0]
            page.on("pageerror", errors.append)
            page.on(
                "request",
                lambda request: request.url.removeprefix("blob:").startswith(origin) or errors.append(request),
            )
            page.goto(address)
            return page

        yield open_tab
    assert not errors


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def wait_for_image(page, image_id):
    expect(page.locator("#viewer")).to_have_attribute("data-id", str(image_id))


def click_image(page, x, y):
    """Click at (`x`, `y`), given as fractions of the image size."""
    box = page.locator("#photograph").bounding_box()
    page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])


def download_table(page, name, directory):
    page.get_by_text("Agreement and sheets").click()
    with page.expect_download() as download_info:
        page.get_by_role("link", name=name).click()
    download_info.value.save_as(directory / name)
    return directory / name


def test_review_page_uploads_screens_and_saves_verdicts(open_page, run, sheet, tmp_path):
    directory = tmp_path / "clinic"
    copy_images(sheet, directory, 3)
    (directory / "dark &amp; ü.png").write_bytes(encode_image(draw(["ungradable"]).image))
    (directory / "letter.pdf").write_text("no image")
    run_cli("predict", f"bundle={run / 'bundle'}", f"images={directory}", f"out={tmp_path / 'predict'}")
    expected = read_text_table(tmp_path / "predict/predictions.csv").query("status != 'unreadable'")
    expected = expected.sort_values("priority", ascending=False, key=lambda cells: cells.astype(float))
    with run_server(1, f"bundle={run / 'bundle'}", f"out={tmp_path / 'out'}") as addresses:
        page = open_page(addresses["reviewer"])
        expect(page.get_by_text("Research software")).to_be_visible()
        page.locator("#folder").set_input_files(directory)
        expect(page.locator("#message")).to_contain_text(re.compile("Added 4 of 5.*letter.pdf.*not a JPEG", re.DOTALL))
        names = [f"clinic/{name}" for name in expected["image"]]
        expect(page.locator("#worklist span:first-child")).to_have_text(names)
        expect(page.locator("#top")).to_contain_text(f"{float(expected['p_abnormal'].iloc[0]):.3f} (threshold")
        press_keys(page, "h", "r")
        expect(page.locator("#heatmap")).to_have_attribute("href", re.compile("blob:"))
        expect(page.locator("#viewer")).to_have_class("red-free")
        press_keys(page, "+")
        assert float(page.locator("#viewer").get_attribute("viewBox").split()[2]) == pytest.approx(
            float(page.locator("#photograph").get_attribute("width")) / 1.5
        )
        press_keys(page, "u", "3", "Enter")
        expect(page.locator("#progress")).to_have_text("1 of 4 reviewed")
        expect(page.locator("#name")).to_have_text(names[1])

        second_page = open_page(addresses["reviewer"])
        for tab in (page, second_page):
            expect(tab.locator("#viewer")).to_have_attribute("data-id", re.compile(r"\d"))
        press_keys(page, "u", "Enter")
        expect(page.locator("#progress")).to_have_text("2 of 4 reviewed")
        press_keys(second_page, "u", "n", "Enter")
        expect(second_page.locator("#message")).to_contain_text("another tab")

        drop_script = """bytes => {
            const dropped = new DataTransfer();
            dropped.items.add(new File([new Uint8Array(bytes)], "a.png"));
            return dropped;
        }"""
        page.dispatch_event(
            "body", "drop", {"dataTransfer": page.evaluate_handle(drop_script, list(encode_image(draw().image)))}
        )
        expect(page.locator("#progress")).to_have_text("2 of 5 reviewed")
        verdicts = read_text_table(download_table(page, "reviews.csv", tmp_path))
    actual = {Path(image).name: label for image, label in verdicts[["image", "label"]].to_numpy()}
    assert actual == dict(zip(expected["image"], ["dr", "ungradable"], strict=False))


def test_grading_page_adjudicates_and_exports_a_trainable_table(open_page, sheet, tmp_path):
    files = copy_images(sheet, tmp_path / "images", 40)
    with run_server(4, f"images={tmp_path / 'images'}", GRADERS, f"out={tmp_path / 'out'}") as addresses:
        first, second = open_page(addresses["first"]), open_page(addresses["second"])
        # With the disc 0.3 of the frame from the fovea, 0.06 towards it is 0.95 mm.
        for page, disc, keys in [(first, 0.8, "2g"), (second, 0.2, "na")]:
            wait_for_image(page, 1)
            expect(page.locator("#discussion")).to_be_hidden()
            (
                click_image(page, disc, 0.5),
                click_image(page, 0.5, 0.5),
                click_image(page, 0.56, 0.5),
                click_image(page, 0.66, 0.34),
            )
            expect(page.locator("#grid path")).to_have_count(20)
            press_keys(page, *keys, "Enter")
            expect(page.locator("#progress")).to_have_text("39 open to you" if page is first else "40 open to you")
        for page, name in [(first, "first"), (second, "second")]:
            page.reload()
            wait_for_image(page, 1)
            expect(page.locator("#others")).to_contain_text(re.compile("first: dr.*second: normal"))
            page.locator("#comment").fill(f"{name} keeps <b>this</b>")
            page.locator("#save").click()
            wait_for_image(page, 2)
        third = open_page(addresses["third"])
        wait_for_image(third, 1)
        expect(third.locator("#discussion")).to_contain_text(re.compile("decides.*second keeps <b>this</b>", re.DOTALL))
        press_keys(third, "1", "2", "g", "Enter")
        expect(third.locator("#discussion")).to_be_hidden()

        for client in map(create_client, (addresses["first"], addresses["second"])):
            for image_id in range(2, 41):
                submit_grading(client, image_id, "dr" if image_id % 3 else "normal")
        reviewer = open_page(addresses["reviewer"])
        marks = read_text_table(download_table(reviewer, "marks.csv", tmp_path))
        expect(reviewer.locator("#kappas")).to_contain_text(re.compile(r"first and second40\d\.\d\d\d\.\d\d to"))
        reviewer.reload()
        labels = download_table(reviewer, "labels.csv", tmp_path)
    assert marks[["eye", "place"]].to_numpy().tolist() == [
        ["right", "inner nasal"],
        ["right", "outer superonasal"],
        ["left", "inner temporal"],
        ["left", "outer superotemporal"],
    ]
    run_cli("train", *QUICK, *get_table_overrides(labels), f"out={tmp_path / 'run'}")
    cohort = read_text_table(tmp_path / "run/cohort.csv").set_index("image")
    assert (len(cohort), cohort["patient"].nunique(), cohort["label"][str(files[0])]) == (40, 20, "amd|dr")

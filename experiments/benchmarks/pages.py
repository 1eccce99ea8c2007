"""The latency in Chromium from saving an answer to the next image, while 10,000 images are being screened."""

import re
import shutil
import statistics
import subprocess
import time

from playwright.sync_api import Page, sync_playwright

from experiments.benchmarks.support.common import FUNDUS_SCRIPT, BenchmarkContext, Rows

_MEASURE_LATENCY = """() => new Promise((resolve) => {
  const [viewer, start] = [document.getElementById("viewer"), performance.now()];
  const onChange = () => viewer.dataset.id && requestAnimationFrame(() => resolve(performance.now() - start));
  new MutationObserver(onChange).observe(viewer, { attributeFilter: ["data-id"] });
  document.getElementById("save").click();
})"""


def measure_latencies(page: Page, keystrokes: str, image_count: int) -> list[float]:
    """Return milliseconds per image, for a user who spends one second on each."""
    page.wait_for_selector("#viewer[data-id]", timeout=120_000)
    latencies = []
    for _ in range(image_count):
        time.sleep(1)
        page.keyboard.type(keystrokes)
        latencies.append(page.evaluate(_MEASURE_LATENCY))
    return latencies


def run_cases(context: BenchmarkContext) -> Rows:
    overrides = [
        f"bundle={context.train_bundle('served')}",
        f"images={context.link_copies(context.originals, context.scale_count(10_000, 4))}",
        "graders=[grader]",
    ]
    command = [FUNDUS_SCRIPT, "serve", *overrides, "port=0", f"out={context.work_directory / 'serve'}"]
    yield "Page", "Median latency", "Maximum"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            urls = (match[0] for line in server.stdout if (match := re.search(r"http\S+", line)))
            for (name, keystrokes), url in zip([("Review", "u1"), ("Grading", "ng")], urls, strict=False):
                page = browser.new_page()
                page.goto(url)
                latencies = measure_latencies(page, keystrokes, context.scale_count(20, 1))
                yield name, f"{statistics.median(latencies):.0f} ms", f"{max(latencies):.0f} ms"
        finally:
            server.kill()

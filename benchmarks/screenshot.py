"""Photograph the top of a run's report, for the README.

    python benchmarks/screenshot.py runs/shop docs/report.png

It needs the `playwright` package, and `chromium` on the PATH.
"""

import argparse
import shutil

from playwright.sync_api import sync_playwright

from aupair_dspy.report import Report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run_dir")
    parser.add_argument("png")
    parser.add_argument("--through", default=".charts", help="CSS selector of the last thing to show")
    parser.add_argument("--width", type=int, default=980)
    parser.add_argument("--scheme", choices=("light", "dark"), default="light")
    arguments = parser.parse_args()
    html = Report(arguments.run_dir).html
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": arguments.width, "height": 600}, color_scheme=arguments.scheme)
        page.set_content(html)
        box = page.locator(f"#verdict, {arguments.through}").last.bounding_box()
        area = {"x": 0, "y": 0, "width": arguments.width, "height": box["y"] + box["height"] + 8}
        page.screenshot(path=arguments.png, full_page=True, clip=area)


if __name__ == "__main__":
    main()

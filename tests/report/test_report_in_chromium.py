import io
import shutil

import pytest
from PIL import Image

from aupair_dspy import Repair
from aupair_dspy.report import Report
from report.scripted import Page, compile_lessons, lessons, model, shop_run

MARKUP = "\"'><img id=intruder src=x onerror=alert(1)>"
HOSTILE = (
    f"{MARKUP}</pre></title></style></svg></iframe><script>alert(1)</script><!-- {{{{ 7*7 }}}} $\\frac{{$ &amp; "
    f"\x00\x1b[31m\u202e{'W' * 300}"
)
OPEN_ALL = "document.querySelectorAll('details').forEach(found => found.open = true)"
# Text that reaches past the window, whether or not something clips it.
STICKING_OUT = """[...document.querySelectorAll('main *')]
    .filter(found => !found.closest('.name, svg') && found.getBoundingClientRect().right > innerWidth).length"""
WORST_CONTRAST = """() => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(part => part / 255)
        .map(part => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
        .reduce((sum, part, place) => sum + part * [0.2126, 0.7152, 0.0722][place], 0.05);
    const behind = found => {
        const colour = getComputedStyle(found).backgroundColor;
        return colour === 'rgba(0, 0, 0, 0)' ? behind(found.parentElement) : colour;
    };
    return Math.min(...[...document.querySelectorAll('main *')]
        .filter(found => [...found.childNodes].some(node => node.nodeType === 3 && node.data.trim()))
        .map(found => light(getComputedStyle(found)[found.closest('svg') ? 'fill' : 'color']) / light(behind(found)))
        .map(ratio => Math.max(ratio, 1 / ratio)));
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    shop_run(root / "shop")
    hostile = root / "<img id=intruder src=x>&lt;"
    with model(f"scripted/{HOSTILE}"):
        compiled = compile_lessons(hostile, noise=HOSTILE)
        compiled.evaluate(lessons(100, 120, HOSTILE), others={HOSTILE: [Repair()]})
        compiled.evaluate(lessons(0, 5, HOSTILE), others={HOSTILE: [Repair()]})
    with model(f"other/{HOSTILE}"):
        compiled.evaluate(lessons(100, 103, HOSTILE))
    shutil.copytree(hostile, root / "cut", ignore=shutil.ignore_patterns("portfolio.json", "evaluation-*"))
    journal = root / "cut" / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().partition(b'"type": "matrix"')[0])
    return {"shop": Report(root / "shop"), "hostile": Report(hostile), "interrupted": Report(root / "cut")}


@pytest.fixture
def visit(browser):
    """Open a file, and fail the test if it asks for anything else, runs a script or logs an error."""
    context, events = browser.new_context(offline=True), []

    def opened(path, width=1100, scheme="light"):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri())
        page.evaluate(OPEN_ALL)
        return page

    yield opened
    context.close()
    assert events == []


@pytest.mark.parametrize("name", ["shop", "hostile", "interrupted"])
@pytest.mark.parametrize(("width", "scheme"), [(1100, "light"), (740, "dark"), (360, "dark"), (360, "light")])
def test_it_fits_the_window_and_can_be_read(reports, visit, name, width, scheme):
    page = visit(reports[name].save(), width, scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(STICKING_OUT) == 0
    assert page.evaluate(WORST_CONTRAST) >= 4.5
    dark = Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((1, 1)) < 128
    assert dark == (scheme == "dark")


def test_the_verdict_is_on_the_first_screen(reports, visit):
    for width in (1100, 360):
        box = visit(reports["shop"].save(), width).locator(".leads").bounding_box()
        assert box["y"] + box["height"] < 800


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("hostile", ".eyebrow .card .leads .legend .choice .problem .diff .titles .name .answer samp th #evaluations"),
        ("interrupted", ".eyebrow .problem .diff .name .answer samp summary"),
    ],
)
def test_hostile_text_stays_text(reports, visit, name, places):
    page = visit(reports[name].save())
    assert page.locator("#intruder, img, script, iframe, a").count() == 0
    for place in places.split():
        assert any(MARKUP in text for text in page.locator(place).all_text_contents()), place
    assert MARKUP in page.locator(".columns i").first.get_attribute("title")
    assert "{{ 7*7 }} $\\frac{$ &amp; \\x00\\x1b[31m\\u202e" in page.locator(".answer").first.text_content()
    assert "://" not in reports[name].html
    assert not [name for _, found in Page(reports[name].html).tags for name in found if name.startswith("on")]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_unmeasured_cells_are_hatched_and_zeros_are_solid(reports, visit, scheme):
    page = visit(reports["shop"].save(), scheme=scheme)

    def shades(selector):
        picture = Image.open(io.BytesIO(page.locator(selector).first.screenshot())).convert("RGB")
        return {colour for _, colour in picture.crop((2, 2, picture.width - 2, picture.height - 2)).getcolors(9999)}

    assert len(shades("rect.zero")) == 1
    assert shades("rect.zero") == shades(".legend .zero") != shades("rect.first")
    assert len(shades(".legend .unmeasured")) > 1


def test_in_a_notebook_no_style_leaks_either_way(reports, visit, tmp_path):
    notebook = tmp_path / "notebook.html"
    host = '<!doctype html><meta charset="utf-8"><style>h2 { display: none }</style><h1>Notes</h1>'
    style = "JSON.stringify([document.body, document.querySelector('h1')].map(e => getComputedStyle(e).font))"
    notebook.write_text(host, encoding="utf-8")
    before = visit(notebook).evaluate(style)
    notebook.write_text(host + reports["hostile"]._repr_html_(), encoding="utf-8")
    page = visit(notebook)
    assert page.evaluate(style) == before
    assert page.locator("body > *").count() == 2
    assert page.frame_locator("iframe").locator("#curves h2").is_visible()
    assert MARKUP in page.frame_locator("iframe").locator(".answer").first.text_content()

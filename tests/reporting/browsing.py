"""Opens a page, and checks what must hold for every page."""

import contextlib
import urllib.parse

HOSTILE = "<img src=x onerror=alert(1)><!--<script>"
DESKTOP, PHONE = {"width": 1200, "height": 900}, {"width": 360, "height": 640}

# The text of whatever needs scrolling sideways, or of chart labels that are cut or overlap.
_OUT_OF_VIEW = """() => {
  const found = [...document.querySelectorAll("html, .scroll, .log, td, .tiles div")]
    .filter((element) => element.scrollWidth > element.clientWidth + 1);
  for (const plot of document.querySelectorAll(".plot")) {
    const frame = plot.getBoundingClientRect(), labels = [...plot.querySelectorAll("text")];
    const boxes = labels.map((label) => label.getBoundingClientRect());
    const overlap = (a, b) =>
      a !== b && a.left < b.right && b.left < a.right && Math.abs(a.top - b.top) < 11;
    found.push(...labels.filter((_, i) => {
      const box = boxes[i];
      return box.left < frame.left || box.right > frame.right || box.bottom > frame.bottom
        || boxes.some((other) => overlap(box, other));
    }));
  }
  return found.map((element) => element.textContent.slice(0, 80));
}"""

# The words of names that go on in another line.
_BROKEN_WORDS = """() => {
  const found = [];
  for (const name of document.querySelectorAll("dt, .run > span, .results td:first-child span")) {
    for (const node of name.childNodes) {
      for (const word of (node.data ?? "").matchAll(/[a-z]+/gi)) {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        if (range.getClientRects().length > 1) found.push(word[0]);
      }
    }
  }
  return found;
}"""

# The least contrast between any text and what lies behind it, as WCAG 2 defines that.
_LEAST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  function luminance(layers) {
    for (const colour of layers) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((x) => x / 255)
      .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }
  const behind = (element) =>
    element ? [...behind(element.parentElement), getComputedStyle(element).backgroundColor] : [];
  const texts = [...document.querySelectorAll("main :not(script, svg, svg *)")]
    .filter((element) => [...element.childNodes].some((node) => node.data?.trim()));
  return Math.min(...texts.map((element) => {
    const ratio = luminance([getComputedStyle(element).color]) / luminance(behind(element));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def resize(page, size):
    """Returns once the charts are drawn again."""
    page.set_viewport_size(size)
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


@contextlib.contextmanager
def opened(browser, path):
    """Yields the page at a desktop's width. Afterwards, checks that it is safe and legible."""
    page, seen = browser.new_page(viewport=DESKTOP), []
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda thing: seen.append(str(thing)))
    page.on("request", lambda request: seen.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")
    for link in page.eval_on_selector_all("a", "links => links.map(a => a.getAttribute('href'))"):
        if link.startswith("#"):
            assert page.locator(f"[id='{link[1:]}']").count() == 1, link
        else:
            assert (path.parent / urllib.parse.unquote(link)).is_file(), link
    assert page.locator("img").count() == 0
    for size, scheme in (DESKTOP, "light"), (PHONE, "dark"):
        page.emulate_media(color_scheme=scheme)
        resize(page, size)
        assert page.evaluate(_OUT_OF_VIEW) == []
        assert page.evaluate(_BROKEN_WORDS) == []
        assert page.evaluate(_LEAST_CONTRAST) >= 4.5
    assert seen == [path.as_uri()]
    page.close()

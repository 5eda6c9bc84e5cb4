"""The page in a real Chromium, driven through Selenium."""

import os
import shutil
from pathlib import Path

import pytest
import torch

for module in ("tokenizers", "safetensors", "matplotlib"):
    pytest.importorskip(module)

from transformer_kernels.cli import main  # noqa: E402
from transformer_kernels.errors import ArgumentError, InputError  # noqa: E402
from transformer_kernels.seq2seq.analysis import AttentionMap, attention_maps  # noqa: E402
from transformer_kernels.seq2seq.attention_page import write_page  # noqa: E402
from transformer_kernels.seq2seq.translator import Translator  # noqa: E402

MODEL = Path(__file__).parent / "format-1"
SOURCE, TARGET = [f"s{n}" for n in range(7)], [f"t{n}" for n in range(4)]


class Page:
    def __init__(self, driver, path):
        self.driver = driver
        driver.get(path.as_uri())
        self.settle()

    def settle(self):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.driver, 60, 0.02).until(lambda _: self.all("[aria-busy=false]"))

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector, property="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e[arguments[1]])"
        return self.driver.execute_script(script, selector, property)

    def pick(self, **choices):
        for name, value in choices.items():
            self.all(f"[name={name}][value='{value}']")[0].click()
            self.settle()

    def actions(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self.driver, duration=0)

    def hover(self, side, index):
        (token,) = self.all(f"#{side} button:nth-child({index + 1})")
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'nearest'})", token)
        self.actions().move_to_element(token).perform()

    def assert_shows(self, side, weights):
        shown = [float(text.rstrip("%")) / 100 for text in self.texts(f"#{side} small")]
        assert shown == pytest.approx(weights.tolist(), abs=0.000501)


@pytest.fixture(scope="module")
def driver():
    browser, server = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and server):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    options.add_argument("--headless")
    options.add_argument("--window-size=1300,1100")
    options.add_argument("--no-sandbox")  # which cannot start as root
    options.add_argument("--disable-dev-shm-usage")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")  # no network
    with webdriver.Chrome(options, webdriver.ChromeService(server)) as driver:
        yield driver


@pytest.fixture
def show(driver, tmp_path):
    """Opens `page.html`, after writing it if given maps. No error may reach the console."""

    def show(*maps, **first):
        if maps:
            write_page(*maps, tmp_path / "page.html", **first)
        return Page(driver, tmp_path / "page.html")

    yield show
    assert driver.get_log("browser") == []
    assert driver.execute_script("return performance.getEntriesByType('resource')") == []


def made_up(source=SOURCE, target=TARGET):
    """The encoder has more layers and heads than the decoder."""
    torch.manual_seed(0)
    shapes = {
        "encoder": (3, 4, source, source),
        "decoder": (2, 2, target, target),
        "cross": (2, 2, target, source),
    }
    return {
        kind: AttentionMap((2 * torch.randn(*counts, len(q), len(k))).softmax(3), q, k)
        for kind, (*counts, q, k) in shapes.items()
    }


def test_the_command_writes_the_models_weights(show, tmp_path, capsys):
    options = ["--text", "ka 4 le mi", "--layer", "1", "--head", "2"]
    assert main(["attention", str(MODEL), *options, "--output", str(tmp_path / "page.html")]) == 0
    assert "entropy" in capsys.readouterr().out
    assert os.listdir(tmp_path) == ["page.html"]
    page, cross = show(), attention_maps(Translator.load(MODEL), "ka 4 le mi")["cross"]
    assert page.texts("#queries bdi") == ["ka", "le", "mi", "</s>"]
    page.hover("queries", 1)
    page.assert_shows("keys", cross.weights[0, 1, 1])
    assert page.texts("#ranking bdi")[0] == cross.key_tokens[cross.weights[0, 1, 1].argmax()]


def test_picking_and_hovering(show):
    maps = made_up()
    page, cross, encoder = show(maps), maps["cross"].weights, maps["encoder"].weights
    page.hover("queries", 2)
    page.assert_shows("keys", cross[0, :, 2].mean(0))
    page.pick(layer=1, head=2)
    page.assert_shows("keys", cross[1, 1, 2])
    page.hover("keys", 6)
    page.assert_shows("queries", cross[1, 1, :, 6])
    page.pick(kind="encoder", layer=2, head=4)
    assert page.texts("#head label") == ["mean", "1", "2", "3", "4"]
    page.hover("queries", 5)
    page.assert_shows("keys", encoder[2, 3, 5])
    page.pick(kind="decoder")  # which has neither that layer nor that head
    assert page.texts(":checked", "value") == ["decoder", "1", "0"]
    page.assert_shows("keys", maps["decoder"].weights[1, :, 0].mean(0))


@pytest.mark.parametrize(("scheme", "ink"), [("light", [23, 92, 211]), ("dark", [96, 165, 250])])
def test_the_heat_map(show, driver, scheme, ink):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    maps = made_up()
    page, weights = show(maps, layer=2, head=1), maps["cross"].weights[1, 0]
    (canvas,) = page.all("#map")
    script = "return [...arguments[0].getContext('2d').getImageData(0, 0, 7, 4).data]"
    pixels = torch.tensor(driver.execute_script(script, canvas)).view(4, 7, 4)
    torch.testing.assert_close((pixels[..., 3] / 255) ** 2, weights, atol=0.005, rtol=0)
    assert pixels.view(-1, 4)[weights.argmax(), :3].tolist() == pytest.approx(ink, abs=2)
    page.actions().move_to_element_with_offset(canvas, 0, 5).perform()
    assert page.texts("#cell") == [f"t2 → s3: {weights[2, 3]:.1%}"]


def test_the_keyboard_alone(show):
    from selenium.webdriver import Keys

    maps = made_up()
    page, weights = show(maps), maps["cross"].weights
    page.actions().send_keys(Keys.TAB, Keys.TAB, Keys.RIGHT).perform()
    page.settle()
    page.actions().send_keys(Keys.TAB, Keys.RIGHT, Keys.TAB, Keys.RIGHT, Keys.RIGHT).perform()
    page.assert_shows("keys", weights[1, 0, 2])
    page.actions().send_keys(Keys.TAB, Keys.END, Keys.LEFT).perform()
    page.assert_shows("queries", weights[1, 0, :, 5])


def test_text_stays_text(show):
    plain = [
        *("</script><script>document.title=1</script>", "<img src=x onerror=document.title=1>"),
        *("<!--<script>", "-->", "]]>", "\"'`\\", "&lt;", "$data ${script}", "犬", "😀", "é"),
    ]
    escaped = {"\0": "\\x00", "a\nb": "a\\nb", "\u202eab": "\\u202eab", "\ud800": "\\ud800"}
    hebrew = ["הכלב", "רץ", "על", "</s>"]
    page = show(made_up([*plain, *escaped], hebrew))
    assert page.texts("#keys bdi") == page.texts("#keys-labels bdi") == [*plain, *escaped.values()]
    assert page.texts("#queries bdi") == hebrew
    for index in (0, 1):
        page.hover("keys", index)
        assert page.texts("#ranking-title bdi") == [plain[index]]
    assert page.driver.title == "Attention"
    assert not page.all("img, bdi *") and len(page.all("script")) == 2
    for side, direction in (("queries", -1), ("keys", 1)):
        first, second = (token.rect["x"] for token in page.all(f"#{side} button")[2:4])
        assert (second - first) * direction > 0


def test_a_long_text(show, tmp_path):
    maps = made_up([f"s{n}" for n in range(500)], [f"t{n}" for n in range(300)])
    page = show(maps, kind="encoder", layer=3, head=4)
    page.hover("queries", 499)
    page.assert_shows("keys", maps["encoder"].weights[2, 3, 499])
    assert page.driver.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    count = sum(each.weights.numel() for each in maps.values())
    assert (tmp_path / "page.html").stat().st_size < 0.7 * count


def test_refusals_keep_the_old_page(tmp_path):
    path, maps = tmp_path / "page.html", made_up()
    path.write_text("old")
    for first in ({"kind": "self"}, {"layer": 0}, {"layer": 3}, {"head": 3}):
        with pytest.raises(ArgumentError, match=f"{next(iter(first))} must be"):
            write_page(maps, path, **first)
    for weights, error, message in (
        (torch.zeros(()).expand(24, 16, 1000, 1000), InputError, "a page holds 150,000,000"),
        (torch.full((1, 1, 4, 7), torch.nan), InputError, "not finite"),
        (torch.zeros(1, 1, 4, 6), ArgumentError, "4 queries and 7 keys"),
    ):
        with pytest.raises(error, match=message):
            write_page({"cross": AttentionMap(weights, TARGET, SOURCE)}, path)
    assert os.listdir(tmp_path) == ["page.html"] and path.read_text() == "old"

"""The status page in headless Chromium. SCREENSHOTS may name a folder for pictures of it."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from bson import MaxKey, MinKey, ObjectId
from playwright.sync_api import expect, sync_playwright
from pymongo import MongoClient

from processes import free_port, running
from run import SHARDGATE
from setup import install

MARKUP = '<img src=x onerror="document.title=1">&amp;'
CHUNKS = 10_000


def lay_out(catalog):
    """Splits and moves would take an hour, so the chunks go straight into the catalog."""
    model = catalog.chunks.find_one_and_delete({"ns": "app.many"})
    bounds = [MinKey(), *range(1, CHUNKS), MaxKey()]
    catalog.chunks.insert_many(
        {**model, "_id": ObjectId(), "min": {"k": low}, "max": {"k": high}}
        | {"shard": f"rs{at * at // 100_000 % 3}"}
        for at, (low, high) in enumerate(zip(bounds, bounds[1:]))
    )


@pytest.fixture(scope="module")
def cluster():
    env = {**os.environ, "MONGO_BIN": str(install.mongodb())}
    with ExitStack() as stack:
        dev = stack.enter_context(running([SHARDGATE, "dev"], stdout=subprocess.PIPE, env=env))
        lines = [dev.stdout.readline().split()[-1] for _ in range(5)]
        client = stack.enter_context(MongoClient(lines[4]))
        client.admin.command("balancerStop")
        client.admin.command("enableSharding", "app", primaryShard="rs0")
        yield SimpleNamespace(client=client, first_shard=lines[0], url=lines[3])


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install Chromium, or set CHROMIUM to the program"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Fails the test if the page logs an error, or asks for anything but itself."""
    page, complaints = browser.new_page(viewport={"width": 1200, "height": 800}), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda own: own.is_navigation_request() or complaints.append(own.url))
    yield page
    page.close()
    assert complaints == []


def keep(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def brightness(page):
    colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
    return sum(int(part) for part in colour[4:-1].split(",")) / 3


def test_it_shows_heat_shapes_findings_and_a_move_with_names_as_text(cluster, page):
    admin, hot = cluster.client.admin, cluster.client.app[MARKUP]
    admin.command("shardCollection", hot.full_name, key={"k": 1})
    # A move is measured beforehand only if it might be too large.
    admin.command("configureCollectionBalancing", hot.full_name, chunkSize=8)
    keys = [f"{MARKUP}{number:04}" for number in range(1200)]
    hot.insert_many({"k": keys[at * 7 % 1200], "padding": "x" * 2000} for at in range(1200))
    for at, shard in ((400, "rs1"), (800, "rs2")):
        admin.command("moveRange", hot.full_name, min={"k": keys[at]}, toShard=shard)
    for turn in range(3000):
        hot.find_one({"k": keys[turn * 7 % 100]} if turn % 10 else {MARKUP: turn})
    limit = {"$set": {"maxBytesPerSecond": 1000}}
    cluster.client.config.settings.update_one({"_id": "balancer"}, limit)
    with ThreadPoolExecutor() as pool:
        move = pool.submit(admin.command, "moveChunk", hot.full_name, find={"k": ""}, to="rs1")
        try:
            deadline = time.monotonic() + 60
            while not any(job["bytesCopied"] for job in admin.command("clusterStatus")["jobs"]):
                assert time.monotonic() < deadline
                time.sleep(0.1)
            page.goto(cluster.url + "?paused")
        finally:
            lifted = {"$unset": {"maxBytesPerSecond": 1}}
            cluster.client.config.settings.update_one({"_id": "balancer"}, lifted)
        move.result(60)

    expect(page.locator("#shards .good")).to_have_text(["up"] * 3)
    expect(page.locator("#findings .tag")).to_contain_text(["balancer-stopped", "hot-range"])
    expect(page.locator("#jobs")).to_contain_text(f"moveChunk app.{MARKUP} from rs0 to rs1")
    assert page.locator("#jobs progress").evaluate("bar => bar.position") > 0
    expect(page.locator("#chunks .incoming")).to_have_count(1)
    scattered = page.locator("#shapes tr", has_text="onerror").locator("td").last
    expect(scattered).to_have_text("3.0")
    cells = page.locator("#heat .heat").evaluate_all(
        "all => all.map(cell => [+cell.getAttribute('fill-opacity'), cell.y.baseVal.value])"
    )
    assert max(cells)[1] <= 26, "the hottest cell is in the first rows"
    assert (page.locator("img").count(), page.title()) == (0, "shardgate")

    for scheme, is_light in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        assert (brightness(page) > 128) == is_light
        keep(page, scheme)
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    keep(page, "narrow")


def test_it_stays_small_with_ten_thousand_chunks_and_shows_unsharded_collections(cluster, page):
    cluster.client.admin.command("shardCollection", "app.many", key={"k": 1})
    with MongoClient(cluster.first_shard) as direct:
        lay_out(direct["_shardgate"])
    # Only a new proxy reads those chunks.
    http = f"127.0.0.1:{free_port()}"
    command = [SHARDGATE, "serve", "--listen=127.0.0.1:0", f"--http={http}", "--drain-ms=0"]
    command.append(f"--backend={cluster.first_shard}")
    with running(command, stdout=subprocess.PIPE) as proxy:
        with MongoClient(proxy.stdout.readline().strip()) as client:
            client.app.plain.insert_many({"_id": number} for number in range(100))
        page.goto(f"http://{http}/")
        expect(page.locator("meta[http-equiv=refresh]")).to_have_count(1)
        page.get_by_role("button", name="Pause").click()
        page.get_by_role("button", name="app.many").click()
        expect(page.locator("#collection h2").first).to_contain_text("10,000 by {k: 1}")
        expect(page.locator("meta[http-equiv=refresh]")).to_have_count(0)
        assert 300 <= page.locator("#chunks rect").count() < 1000
        keep(page, "many")

        page.get_by_role("button", name="app.plain").click()
        expect(page.locator("#collection")).to_contain_text("shardgate advise app.plain")
        expect(page.locator("#shapes code")).to_have_text(["insert, ordered"])

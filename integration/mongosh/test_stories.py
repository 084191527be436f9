"""Operators' stories, each in a real mongosh, alone and under a writer.

They change the cluster's settings and shards, so they get a cluster of their own.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime, timezone

import pytest
from pymongo import MongoClient

from run import start_cluster

STORIES = ["readings", "rising", "tenant", "regions", "window", "shards"]


@pytest.fixture(scope="module")
def uri():
    with ExitStack() as stack:
        yield start_cluster(stack, [])[0]


def write_until(stop, data):
    """Inserts and increments under every story's keys, and returns how often it did."""
    count = 0
    while not stop.wait(0.02):
        keys = {"device": count, "ts": datetime.now(timezone.utc), "order": count}
        places = {"region": ["eu", "us"][count % 2], "tenant": ["huge", "tiny"][count % 2]}
        data.insert_one({"_id": count, "writer": 0, **keys, **places})
        assert data.update_one({"_id": count // 2}, {"$inc": {"writer": 1}}).modified_count == 1
        count += 1
    return count


@pytest.mark.parametrize("has_writer", [False, True], ids=["alone", "under_a_writer"])
@pytest.mark.parametrize("story", STORIES)
def test_story(mongosh, monkeypatch, uri, story, has_writer):
    name = f"{story}_{int(has_writer)}"
    monkeypatch.setenv("MONGODB_URI", uri)
    monkeypatch.setenv("STORY_DATABASE", name)
    stop = threading.Event()
    with MongoClient(uri) as client, ThreadPoolExecutor() as pool:
        data = client[name].data
        writing = pool.submit(write_until, stop, data) if has_writer else None
        try:
            mongosh("--file", "stories/common.js", "--file", f"stories/{story}.js")
        finally:
            stop.set()
        if writing:
            count = writing.result()
            found = [
                (d["_id"], d["writer"]) for d in data.find({"writer": {"$gte": 0}}).sort("_id")
            ]
            assert count > 0
            assert found == [(n, min(2, max(0, count - 2 * n))) for n in range(count)]
        client.drop_database(name)

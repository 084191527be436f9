import bson
import pytest
from pymongo import CursorType, monitoring
from samples import contents, reading, readings

MIB = 1024 * 1024


class Commands(monitoring.CommandListener):
    def __init__(self):
        self.sent = []

    def started(self, event):
        self.sent.append(event)

    def succeeded(self, event):
        pass

    def failed(self, event):
        pass


def padded(k, size):
    return reading(k, pad=bytes(size - len(bson.encode(reading(k, pad=b"")))))


@pytest.fixture(params=["unsharded", "ranged"])
def empty(request, emptied):
    return emptied(request.param)


def test_the_driver_sees_a_router(client):
    hello = client.admin.command("hello")
    assert client.topology_description.topology_type_name == "Sharded"
    assert (hello["maxBsonObjectSize"], hello["maxMessageSizeBytes"]) == (16 * MIB, 48_000_000)


@pytest.mark.parametrize("compressor", ["snappy", "zlib", "zstd"])
def test_compression(empty, connect, compressor):
    with connect(compressors=compressor) as client:
        # The driver falls back to plain messages in silence, so ask what was agreed.
        assert client.admin.command("hello", compression=[compressor])["compression"] == [
            compressor
        ]
        same = client[empty.database.name][empty.name]
        documents = [reading(k, text="ab" * 2000) for k in range(300)]
        same.insert_many(documents)
        assert list(same.find(batch_size=70).sort("k")) == documents


@pytest.mark.parametrize("compressors", [[], ["snappy"]], ids=["plain", "snappy"])
def test_exhaust_cursor_streams_and_frees_its_connection(empty, connect, compressors):
    empty.insert_many(readings())
    with connect(maxPoolSize=1, compressors=compressors) as client:
        same = client[empty.database.name][empty.name]
        streamed = same.find(cursor_type=CursorType.EXHAUST, batch_size=7)
        assert list(streamed.sort("k")) == readings()
        with same.find(cursor_type=CursorType.EXHAUST, batch_size=2) as abandoned:
            assert len([next(abandoned) for _ in range(9)]) == 9
        assert contents(same) == readings()


def test_a_document_of_exactly_16_mib(empty):
    largest = padded(150, 16 * MIB)
    empty.insert_many([reading(1), largest, reading(250)])
    assert empty.find_one({"k": 150}) == largest
    assert contents(empty) == [reading(1), largest, reading(250)]
    assert empty.replace_one({"k": 150}, {**largest, "n": 1}).modified_count == 1
    assert empty.find_one({"_id": 150}) == {**largest, "n": 1}


def test_a_48_mb_message_comes_back_in_batches_that_fit(empty, connect):
    documents = [padded(k * 6, 999_000) for k in range(48)]
    commands = Commands()
    with connect(event_listeners=[commands]) as client:
        client[empty.database.name][empty.name].insert_many(documents, ordered=False)
    assert [event.command_name for event in commands.sent].count("insert") == 1
    assert list(empty.find().sort("k")) == documents

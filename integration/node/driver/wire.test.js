import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { BSON, Binary } from "mongodb";
import { connect, everyKey, holding, reading } from "../cluster.js";

function padded(k, size) {
  const overhead = BSON.calculateObjectSize(reading(k, { pad: new Binary() }));
  return reading(k, { pad: new Binary(Buffer.alloc(size - overhead, k)) });
}

// On a mismatch, deepEqual would try to print megabytes.
function assertSameBytes(found, expected) {
  assert.deepEqual(
    found.map(({ _id }) => _id),
    expected.map(({ _id }) => _id),
  );
  found.forEach((document, i) => assert.ok(expected[i].pad.buffer.equals(document.pad.buffer)));
}

for (const compressor of ["snappy", "zlib", "zstd"]) {
  test(`${compressor} compression`, async (t) => {
    const { dbName, collectionName } = await holding("hashed", []);
    const client = await connect({ compressors: [compressor] });
    t.after(() => client.close());
    // The driver falls back to plain messages in silence, so ask what was agreed.
    const hello = await client.db("admin").command({ hello: 1, compression: [compressor] });
    assert.deepEqual(hello.compression, [compressor]);
    const collection = client.db(dbName).collection(collectionName);
    const documents = everyKey.map((k) => reading(k, { text: "ab".repeat(2000) }));
    await collection.insertMany(documents);
    assert.deepEqual(await collection.find().sort("k").batchSize(70).toArray(), documents);
  });
}

// The driver offers no exhaust cursor; its monitor is what reads a stream of replies.
test("hello streams to the driver's monitor", async (t) => {
  const client = await connect({ heartbeatFrequencyMS: 500, serverMonitoringMode: "stream" });
  t.after(() => client.close());
  const failures = [];
  client.on("serverHeartbeatFailed", ({ failure }) => failures.push(failure));
  for (let beats = 0; beats < 3; beats++) {
    const [{ awaited, reply }] = await once(client, "serverHeartbeatSucceeded");
    if (beats === 2) assert.deepEqual([awaited, reply.msg], [true, "isdbgrid"]);
  }
  assert.deepEqual(failures, []);
});

for (const layout of ["unsharded", "ranged"]) {
  test(`${layout}: a document of 16 MiB`, async () => {
    // The driver refuses a batch of exactly the limit, but not a single insert.
    const documents = [padded(1, 100), padded(150, 16 * 1024 * 1024), padded(250, 100)];
    const collection = await holding(layout, []);
    for (const document of documents) await collection.insertOne(document);
    assertSameBytes(await collection.find().sort("k").toArray(), documents);
  });

  test(`${layout}: 48 MB go in, and come back in batches that fit`, async () => {
    const documents = everyKey.slice(0, 48).map((i) => padded(i * 6, 1_000_000));
    const collection = await holding(layout, documents);
    assertSameBytes(await collection.find().sort("k").toArray(), documents);
  });
}

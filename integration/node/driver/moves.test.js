import assert from "node:assert/strict";
import { test } from "node:test";
import {
  COUNT,
  chunksOf,
  contents,
  everyKey,
  ids,
  move,
  newCollection,
  readings,
  shards,
} from "../cluster.js";

test("writes count once while a chunk moves", async () => {
  const collection = await newCollection("hashed");
  const expected = readings();
  await collection.insertMany(readings());
  let moving = true;

  async function moveAround() {
    const [chunk] = await chunksOf(collection);
    for (const shard of [...shards.filter((shard) => shard !== chunk.shard), chunk.shard]) {
      await move(collection, chunk, shard);
      assert.equal((await chunksOf(collection))[0].shard, shard);
    }
  }
  async function increment(field) {
    for (let k = 0; moving; k = (k + 1) % COUNT) {
      assert.equal(
        (await collection.updateOne({ [field]: k }, { $inc: { n: 1 } })).modifiedCount,
        1,
      );
      expected[k].n += 1;
    }
  }
  async function scan() {
    while (moving) assert.deepEqual(await ids(collection), everyKey);
  }

  await Promise.all([
    moveAround().finally(() => (moving = false)),
    increment("k"),
    increment("_id"),
    scan(),
  ]);
  assert.ok(expected[0].n >= 2);
  assert.deepEqual(await contents(collection), expected);
});

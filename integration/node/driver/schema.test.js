import assert from "node:assert/strict";
import { test } from "node:test";
import {
  COUNT,
  admin,
  chunksOf,
  ids,
  newCollection,
  newDatabase,
  readings,
  spread,
} from "../cluster.js";

// Spreading a collection again would bring back whatever a shard had kept of it.
const spreadAgain = (collection) => spread(collection, { key: { k: "hashed" } });

test("indexes and drop reach every shard", async () => {
  const collection = await newCollection("hashed");
  await collection.insertMany(readings());
  const name = await collection.createIndex({ rank: 1 });
  assert.ok(await collection.indexExists(name));
  // A hint fails on any shard that lacks the index.
  assert.equal((await collection.find().hint(name).toArray()).length, COUNT);
  await assert.rejects(collection.createIndex({ n: 1 }, { unique: true }), { code: 11000 });

  await collection.drop();
  assert.deepEqual(await chunksOf(collection), []);
  await spreadAgain(collection);
  assert.deepEqual(await ids(collection), []);
  assert.equal(await collection.indexExists(name), false);
});

test("dropDatabase reaches every shard", async () => {
  const db = await newDatabase();
  const collection = await newCollection("hashed", db);
  await collection.insertMany(readings());
  await db.dropDatabase();
  const { databases } = await admin.command({ listDatabases: 1 });
  assert.ok(databases.every(({ name }) => name !== db.databaseName));
  assert.deepEqual(await ids(await spreadAgain(collection)), []);
});

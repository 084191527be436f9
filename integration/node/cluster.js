// A connection to any router with three shards, found through MONGODB_URI, and sample data.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after } from "node:test";
import { Long, MongoClient } from "mongodb";

// Each layout is a shard key and the points that cut it into one chunk per shard.
const LAYOUTS = {
  unsharded: {},
  hashed: { key: { k: "hashed" } },
  ranged: { key: { k: 1 }, cuts: [{ k: 100 }, { k: 200 }] },
  compound: {
    key: { "at.zone": 1, k: "hashed" },
    cuts: [1, 2].map((zone) => ({ "at.zone": zone, k: Long.ZERO })),
  },
};
export const layouts = Object.keys(LAYOUTS);

export const connect = (options) =>
  MongoClient.connect(process.env.MONGODB_URI, { socketTimeoutMS: 60_000, ...options });
export const client = await connect();
export const admin = client.db("admin");

const listed = await admin.command({ listShards: 1 });
export const shards = listed.shards
  .map((shard) => shard._id)
  .sort()
  .slice(0, 3);
assert.equal(shards.length, 3, "this suite needs three shards");

const uniqueName = (prefix) => `${prefix}_${randomUUID().slice(0, 8)}`;
const databases = [];

export async function newDatabase() {
  const database = client.db(uniqueName("node"));
  databases.push(database);
  await admin.command({ enableSharding: database.databaseName, primaryShard: shards[0] });
  return database;
}

export const db = await newDatabase();

after(async () => {
  try {
    for (const database of databases) await database.dropDatabase();
  } finally {
    await client.close();
  }
});

export async function chunksOf({ namespace }) {
  const config = client.db("config");
  const entry = await config.collection("collections").findOne({ _id: namespace });
  if (!entry) return [];
  return config
    .collection("chunks")
    .find({ uuid: entry.uuid }, { promoteLongs: false })
    .sort("min")
    .toArray();
}

export async function move({ namespace }, { min, max }, to) {
  await admin.command({ moveChunk: namespace, bounds: [min, max], to, _waitForDelete: true });
}

/** Shards a collection so that each of the three shards owns a part. */
export async function spread(collection, { key, cuts = [] }) {
  await admin.command({ shardCollection: collection.namespace, key });
  for (const middle of cuts) await admin.command({ split: collection.namespace, middle });
  if (cuts.length > 0) {
    for (const [i, chunk] of (await chunksOf(collection)).entries()) {
      await move(collection, chunk, shards[i]);
    }
  }
  const owners = (await chunksOf(collection)).map((chunk) => chunk.shard);
  for (const shard of shards) assert.ok(owners.includes(shard), `${shard} owns no chunk`);
  return collection;
}

export function newCollection(layout, database = db) {
  const name = uniqueName(layout);
  if (layout === "unsharded") return database.createCollection(name);
  return spread(database.collection(name), LAYOUTS[layout]);
}

// Spreading a collection takes a while, so tests that change only documents share one.
const shared = {};

export async function holding(layout, documents = readings()) {
  const collection = (shared[layout] ??= await newCollection(layout));
  await collection.deleteMany({});
  if (documents.length > 0) await collection.insertMany(documents);
  return collection;
}

export const COUNT = 300;
export const everyKey = Array.from({ length: COUNT }, (_, k) => k);

/** `rank` is unique and jumps between shards, so a sort on it has to merge. */
export function reading(k, changes) {
  return { _id: k, k, at: { zone: k % 3 }, rank: (k * 107) % COUNT, n: 0, ...changes };
}

export function readings(keys = everyKey) {
  return keys.map((k) => reading(k));
}

/** A filter that names the whole shard key, whichever it is. */
export const keyOf = (k) => ({ k, "at.zone": k % 3 });

export async function contents(collection, filter = {}) {
  return (await collection.find(filter).toArray()).sort((a, b) => a._id - b._id);
}

export async function ids(collection, filter) {
  return (await contents(collection, filter)).map((document) => document._id);
}

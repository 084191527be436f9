// What the stories share. Each plays in the database that STORY_DATABASE names, on its collection
// `data`. A writer may be at work there too; its documents have the field `writer`.

globalThis.assert = require("node:assert/strict");
globalThis.config = db.getSiblingDB("config");
globalThis.data = db.getSiblingDB(process.env.STORY_DATABASE).data;
globalThis.namespace = data.getFullName();
globalThis.own = { writer: { $exists: false } };
globalThis.MB = 1024 * 1024;

// The shell's arrays and objects come from another realm, so compare their text.
globalThis.same = (found, expected) => assert.equal(EJSON.stringify(found), EJSON.stringify(expected));

globalThis.until = (what, condition) => {
  const deadline = Date.now() + 90_000;
  while (!condition()) {
    assert.ok(Date.now() < deadline, `gave up waiting until ${what}`);
    sleep(100);
  }
};

// Documents of about 4 KB, so that few make a chunk.
globalThis.fill = (count, fields) => {
  const padding = "x".repeat(4000);
  const documents = Array.from({ length: count }, (_, index) => ({ ...fields(index), padding }));
  data.insertMany(documents, { ordered: false });
};

globalThis.chunks = (filter = {}) => {
  const { uuid } = config.collections.findOne({ _id: namespace });
  return config.chunks.find({ uuid, ...filter }).sort({ min: 1 }).toArray();
};

// The bytes that each shard owns, by name.
globalThis.distribution = () => {
  const { shards } = sh.getShardedDataDistribution().toArray().find((row) => row.ns === namespace);
  const owners = shards.filter((shard) => Number(shard.numOwnedDocuments) > 0);
  return Object.fromEntries(owners.map((shard) => [shard.shardName, Number(shard.ownedSizeBytes)]));
};

globalThis.balanced = () => {
  until("the collection is balanced", () => sh.balancerCollectionStatus(namespace).balancerCompliant);
  db.adminCommand({ cleanupOrphaned: namespace });
};

globalThis.assertEven = (shards) => {
  const sizes = Object.values(distribution());
  assert.equal(sizes.length, shards);
  assert.ok(Math.max(...sizes) - Math.min(...sizes) <= 1.1 * MB, `uneven: ${sizes}`);
};

globalThis.shardsAskedFor = (filter) => {
  const { shards } = data.find(filter).explain().queryPlanner.winningPlan;
  return shards.map((shard) => shard.shardName).sort();
};

config.settings.updateOne({ _id: "chunksize" }, { $set: { value: 1 } }, { upsert: true });
config.settings.updateOne({ _id: "balancer" }, { $unset: { activeWindow: true } });
sh.startBalancer();

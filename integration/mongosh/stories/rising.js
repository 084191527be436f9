// Events were sharded by their time, so one shard takes every insert. They are resharded by device.

data.createIndex({ ts: 1 });
sh.shardCollection(namespace, { ts: 1 });
// Not the clock's time, since a whole batch can be made in one millisecond.
const first = Date.now() - 600;
fill(600, (index) => ({ device: index % 100, ts: new Date(first + index) }));
const { keyCharacteristics } = data.analyzeShardKey({ ts: 1 });
assert.equal(keyCharacteristics.monotonicity.type, "monotonic");
const lately = new Date();
const newest = { ts: { $gte: lately } };
sh.moveRange(namespace, "rs1", { ts: lately }, { ts: MaxKey() });
fill(100, (index) => ({ device: index, ts: new Date() }));
assert.equal(shardsAskedFor(newest).length, 1);

sh.reshardCollection(namespace, { device: "hashed" }, false, { numInitialChunks: 6 });
same(config.collections.findOne({ _id: namespace }).key, { device: "hashed" });
assert.equal(chunks().length, 6);
assert.equal(data.countDocuments(own), 700);
const { shards } = data.find({ ...newest, ...own }).explain("executionStats").executionStats.executionStages;
same(shards.map((shard) => shard.nReturned > 10), [true, true, true]);

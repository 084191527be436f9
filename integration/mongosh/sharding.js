// An operator's first steps: shard a collection in place, split it, move the parts, and query it.

const assert = require("node:assert/strict");
// The shell's arrays and objects come from another realm, so compare their text.
const same = (found, expected) => assert.equal(EJSON.stringify(found), EJSON.stringify(expected));

const shards = db
  .adminCommand({ listShards: 1 })
  .shards.map((shard) => shard._id)
  .sort();
const config = db.getSiblingDB("config");
const plant = db.getSiblingDB(`mongosh_${ObjectId()}`);
const readings = plant.readings;
const namespace = readings.getFullName();

function chunksOf(collection) {
  const { uuid } = config.collections.findOne({ _id: collection.getFullName() });
  return config.chunks.find({ uuid }).sort({ min: 1 }).toArray();
}

// assert.throws would return before the shell had the router's answer.
function refusal(action) {
  try {
    action();
  } catch (error) {
    return error.codeName;
  }
}

try {
  assert.equal(db.hello().msg, "isdbgrid");
  sh.enableSharding(plant.getName(), shards[1]);
  assert.equal(config.databases.findOne({ _id: plant.getName() }).primary, shards[1]);

  readings.insertMany(Array.from({ length: 300 }, (_, device) => ({ device, level: device % 7 })));
  readings.createIndex({ device: 1 });
  assert.equal(sh.shardCollection(namespace, { device: 1 }).collectionsharded, namespace);
  same(
    chunksOf(readings).map((chunk) => chunk.shard),
    [shards[1]],
  );

  sh.splitAt(namespace, { device: 100 });
  sh.splitAt(namespace, { device: 200 });
  sh.moveChunk(namespace, { device: 0 }, shards[0]);
  sh.moveChunk(namespace, { device: 250 }, shards[2]);
  same(
    chunksOf(readings).map(({ min, shard }) => [min.device, shard]),
    [
      [MinKey(), shards[0]],
      [100, shards[1]],
      [200, shards[2]],
    ],
  );
  assert.equal(
    refusal(() => sh.moveChunk(namespace, { device: 0 }, "nowhere")),
    "ShardNotFound",
  );

  assert.equal(readings.countDocuments(), 300);
  assert.equal(readings.findOne({ device: 250 }).level, 250 % 7);
  const page = readings.find({ level: 0 }).sort({ device: -1 }).skip(12).limit(4).toArray();
  same(
    page.map((reading) => reading.device),
    [210, 203, 196, 189],
  );
  assert.equal(readings.updateMany({ level: 0 }, { $set: { low: true } }).modifiedCount, 43);
  assert.equal(readings.deleteMany({ low: true }).deletedCount, 43);

  sh.shardCollection(plant.events.getFullName(), { _id: "hashed" });
  same([...new Set(chunksOf(plant.events).map((chunk) => chunk.shard))].sort(), shards);

  const wasBalancing = sh.getBalancerState();
  sh.startBalancer();
  assert.equal(sh.getBalancerState(), true);
  sh.stopBalancer();
  assert.equal(sh.getBalancerState(), false);
  if (wasBalancing) sh.startBalancer();
} finally {
  plant.dropDatabase();
}
print("all checks passed");

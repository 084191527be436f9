// A plant's readings have outgrown their replica set, and are sharded in place by a hash of the device.

fill(1000, (index) => ({ device: index % 250, ts: index }));
data.createIndex({ device: "hashed" });
sh.shardCollection(namespace, { device: "hashed" });
balanced();

assertEven(3);
assert.equal(data.countDocuments(own), 1000);
assert.equal(shardsAskedFor({ device: 7 }).length, 1);
same(data.getShardLocation().shards.sort(), ["rs0", "rs1", "rs2"]);
assert.equal(data.getShardDistribution().value.Totals.chunks, chunks().length);

const status = sh.status().value;
same(status.shards.map((shard) => shard._id), ["rs0", "rs1", "rs2"]);
assert.equal(status.balancer["Currently enabled"], "yes");
assert.equal(status["active mongoses"].length, 1);
assert.match(EJSON.stringify(status.balancer["Migration Results for the last 24 hours"]), /Success/);
const listed = status.databases.find((entry) => entry.database._id === data.getDB().getName());
assert.equal(listed.collections[namespace].chunkMetadata.length, 3);

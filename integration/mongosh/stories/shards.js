// A shard is retired, with a database that lives on it. Later the cluster needs a third shard again.

const { host } = config.shards.findOne({ _id: "rs2" });
const side = db.getSiblingDB(`${data.getDB().getName()}_side`);
sh.enableSharding(side.getName(), "rs2");
side.notes.insertOne({ text: "keep me" });
fill(1600, (index) => ({ device: index }));
data.createIndex({ device: 1 });
sh.shardCollection(namespace, { device: 1 });
balanced();

const started = db.adminCommand({ removeShard: "rs2" });
same([started.state, started.dbsToMove], ["started", [side.getName()]]);
db.adminCommand({ movePrimary: side.getName(), to: "rs0" });
until("the shard has left", () => db.adminCommand({ removeShard: "rs2" }).state === "completed");
same(sh.listShards().map((shard) => shard._id), ["rs0", "rs1"]);
assert.equal(side.notes.findOne().text, "keep me");
assertEven(2);

assert.equal(sh.addShard(host).shardAdded, "rs2");
balanced();
assertEven(3);
assert.equal(data.countDocuments(own), 1600);
side.dropDatabase();

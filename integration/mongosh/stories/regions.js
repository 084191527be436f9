// Each region's customers must stay on that region's shards.

const range = (region) => [{ region, device: MinKey() }, { region, device: MaxKey() }];
fill(300, (index) => ({ region: ["eu", "us", "other"][index % 3], device: index }));
data.createIndex({ region: 1, device: 1 });
sh.shardCollection(namespace, { region: 1, device: 1 });
sh.addShardToZone("rs1", "EU");
sh.addShardTag("rs2", "US");
sh.updateZoneKeyRange(namespace, ...range("eu"), "EU");
sh.addTagRange(namespace, ...range("us"), "US");
balanced();

const within = (region) => ({ region, device: { $gte: 0 } });
same(["eu", "us", "other"].map((region) => shardsAskedFor(within(region))), [["rs1"], ["rs2"], ["rs0"]]);
const listed = sh.status().value.databases.find((entry) => entry.database._id === data.getDB().getName());
same(listed.collections[namespace].tags.map((zone) => zone.tag), ["EU", "US"]);

// Europe gets another shard, and gives up its old one.
sh.addShardToZone("rs0", "EU");
sh.removeShardFromZone("rs1", "EU");
balanced();
same(shardsAskedFor(within("eu")), ["rs0"]);
assert.equal(data.countDocuments(own), 300);

sh.removeRangeFromZone(namespace, ...range("eu"));
sh.removeTagRange(namespace, ...range("us"));
sh.removeShardFromZone("rs0", "EU");
sh.removeShardTag("rs2", "US");
assert.equal(config.tags.countDocuments(), 0);

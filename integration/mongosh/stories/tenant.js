// One tenant is larger than a chunk can be. Adding the order to the key lets it be divided.

fill(1100, (index) => ({ tenant: index < 1000 ? "huge" : `small${index}`, order: index }));
data.createIndex({ tenant: 1 });
sh.shardCollection(namespace, { tenant: 1 });
until("a chunk is jumbo", () => chunks({ jumbo: true }).length === 1);
balanced();
assert.equal(shardsAskedFor({ tenant: "huge" }).length, 1);
assert.ok(Math.max(...Object.values(distribution())) > 3.5 * MB);

data.createIndex({ tenant: 1, order: 1 });
db.adminCommand({ refineCollectionShardKey: namespace, key: { tenant: 1, order: 1 } });
balanced();
same(chunks({ jumbo: true }), []);
assertEven(3);
assert.equal(shardsAskedFor({ tenant: "huge" }).length, 3);
assert.equal(data.countDocuments({ tenant: "huge", ...own }), 1000);

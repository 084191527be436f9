// A developer's day on a sharded collection: aggregate, explain, and look at sizes and indexes.

const assert = require("node:assert/strict");
// The shell's arrays and objects come from another realm, so compare their text.
const same = (found, expected) => assert.equal(EJSON.stringify(found), EJSON.stringify(expected));

const shards = db
  .adminCommand({ listShards: 1 })
  .shards.map((shard) => shard._id)
  .sort();
const shop = db.getSiblingDB(`mongosh_${ObjectId()}`);
const orders = shop.orders;

function shardsAsked(filter) {
  const { winningPlan } = orders.find(filter).explain().queryPlanner;
  return winningPlan.shards.map((shard) => shard.shardName).sort();
}

try {
  sh.shardCollection(orders.getFullName(), { customer: "hashed" });
  orders.insertMany(
    Array.from({ length: 90 }, (_, i) => ({ _id: i, customer: i, item: i % 3, price: i })),
  );
  shop.items.insertMany(["bolt", "nut", "screw"].map((name, _id) => ({ _id, name })));

  const bestSellers = orders.aggregate([
    { $group: { _id: "$item", mean: { $avg: "$price" } } },
    { $sort: { mean: -1 } },
    { $limit: 2 },
    { $lookup: { from: "items", localField: "_id", foreignField: "_id", as: "item" } },
  ]);
  same(
    bestSellers.toArray().map(({ item, mean }) => [item[0].name, mean]),
    [
      ["screw", 45.5],
      ["nut", 44.5],
    ],
  );
  same(orders.distinct("item").sort(), [0, 1, 2]);
  assert.equal(
    orders.findOneAndUpdate({ item: 1 }, { $set: { paid: true } }, { sort: { price: -1 } })._id,
    88,
  );

  shop.createView("cheap", "orders", [{ $match: { price: { $lt: 10 } } }]);
  assert.equal(shop.cheap.countDocuments(), 10);

  assert.equal(shardsAsked({ customer: 7 }).length, 1);
  same(shardsAsked({ item: 1 }), shards);
  assert.equal(orders.find({ item: 1 }).explain("executionStats").executionStats.nReturned, 30);

  const stats = orders.stats();
  same([stats.sharded, stats.count, Object.keys(stats.shards).sort()], [true, 90, shards]);
  assert.equal(orders.getShardDistribution().value.Totals.docs, 90);
  same(
    orders.getIndexes().map((index) => index.name),
    ["_id_", "customer_hashed"],
  );
  assert.equal(orders.validate().valid, true);

  orders.renameCollection("sales");
  assert.equal(shop.sales.countDocuments(), 90);
  same(shop.getCollectionNames().sort(), ["cheap", "items", "sales", "system.views"]);
} finally {
  shop.dropDatabase();
}
print("all checks passed");

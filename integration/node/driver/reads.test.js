import assert from "node:assert/strict";
import { test } from "node:test";
import { COUNT, everyKey, holding, ids, keyOf, layouts, readings } from "../cluster.js";

const QUERIES = [
  [keyOf(250), (k) => k === 250],
  [{ _id: 199 }, (k) => k === 199],
  [{ "at.zone": 1 }, (k) => k % 3 === 1],
  [{ k: { $in: [1, 100, 299, 1000] } }, (k) => [1, 100, 299].includes(k)],
  [{ k: { $gte: 100, $lte: 200 } }, (k) => k >= 100 && k <= 200],
  [{ $or: [{ k: 1 }, { _id: 222 }] }, (k) => k === 1 || k === 222],
];

for (const layout of layouts) {
  test(`${layout}: filters find and count the same documents`, async () => {
    const collection = await holding(layout);
    for (const [filter, matches] of QUERIES) {
      const expected = everyKey.filter(matches);
      assert.deepEqual(await ids(collection, filter), expected);
      assert.equal(await collection.countDocuments(filter), expected.length);
    }
    assert.equal(await collection.estimatedDocumentCount(), COUNT);
    assert.equal(await collection.countDocuments({}, { skip: 290, limit: 20 }), 10);
  });

  test(`${layout}: a sorted merge with skip, limit and small batches`, async () => {
    const collection = await holding(layout);
    const descending = readings().sort((a, b) => b.rank - a.rank);
    for (const [skip, limit, batchSize] of [
      [0, COUNT, 7],
      [95, 110, 3],
      [290, 50, 1],
      [5, 4, 4],
    ]) {
      const found = collection.find({}, { sort: { rank: -1 }, skip, limit, batchSize });
      assert.deepEqual(await found.toArray(), descending.slice(skip, skip + limit));
    }
    const last = await collection.findOne({}, { sort: { rank: -1 }, projection: { _id: 1 } });
    assert.deepEqual(last, { _id: descending[0]._id });
  });
}

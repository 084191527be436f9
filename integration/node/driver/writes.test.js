import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import {
  COUNT,
  connect,
  contents,
  holding,
  ids,
  keyOf,
  layouts,
  reading,
  readings,
} from "../cluster.js";

const INCREMENT = { $inc: { n: 1 } };

async function refusal(write) {
  const error = await write.then(
    () => assert.fail("the write succeeded"),
    (error) => error,
  );
  const errors = error.writeErrors.map(({ index, code }) => [index, code]);
  return { errors, result: error.result };
}

async function waitFor(condition) {
  for (const deadline = Date.now() + 30_000; !(await condition()); await sleep(20)) {
    assert.ok(Date.now() < deadline, "the write never showed");
  }
}

for (const layout of layouts) {
  test(`${layout}: single writes, by key and by _id alone`, async () => {
    const collection = await holding(layout, readings([1, 2, 151, 152, 250, 251]));
    for (const filter of [keyOf(1), { _id: 151 }, { _id: 250 }]) {
      assert.equal((await collection.updateOne(filter, INCREMENT)).modifiedCount, 1);
    }
    for (const filter of [keyOf(251), { _id: 152 }]) {
      assert.equal((await collection.deleteOne(filter)).deletedCount, 1);
      assert.equal((await collection.updateOne(filter, INCREMENT)).matchedCount, 0);
    }
    await collection.replaceOne(keyOf(2), reading(2, { n: 1 }));
    const upsert = await collection.replaceOne(keyOf(299), reading(299, { n: 1 }), {
      upsert: true,
    });
    assert.equal(upsert.upsertedId, 299);
    const expected = [1, 2, 151, 250, 299].map((k) => reading(k, { n: 1 }));
    assert.deepEqual(await contents(collection), expected);
  });

  test(`${layout}: updateMany and deleteMany sum over shards`, async () => {
    const collection = await holding(layout);
    const updated = await collection.updateMany({ rank: { $lt: 120 } }, INCREMENT);
    assert.deepEqual([updated.matchedCount, updated.modifiedCount], [120, 120]);
    assert.equal((await collection.deleteMany({ n: 0 })).deletedCount, COUNT - 120);
    assert.deepEqual(await contents(collection, { rank: { $gte: 120 } }), []);
  });

  for (const ordered of [true, false]) {
    const order = ordered ? "ordered" : "unordered";

    test(`${layout}: errors of an ${order} insert keep their indexes`, async () => {
      const collection = await holding(layout, readings([2, 151]));
      const batch = readings([1, 250, 151, 3, 2, 260]);
      const { errors, result } = await refusal(collection.insertMany(batch, { ordered }));
      assert.deepEqual(
        errors,
        ordered
          ? [[2, 11000]]
          : [
              [2, 11000],
              [4, 11000],
            ],
      );
      assert.equal(result.insertedCount, ordered ? 2 : 4);
      assert.deepEqual(
        await ids(collection),
        ordered ? [1, 2, 151, 250] : [1, 2, 3, 151, 250, 260],
      );
    });

    test(`${layout}: errors and upserts of an ${order} update keep their indexes`, async () => {
      const collection = await holding(layout, [reading(1), reading(151, { n: "text" })]);
      const update = { ...INCREMENT, $setOnInsert: { _id: 250 } };
      const batch = [250, 151, 1].map((k) => ({
        updateOne: { filter: keyOf(k), update, upsert: true },
      }));
      const { errors, result } = await refusal(collection.bulkWrite(batch, { ordered }));
      assert.deepEqual(errors, [[1, 14]]);
      assert.deepEqual(result.upsertedIds, { 0: 250 });
      assert.deepEqual(await ids(collection, { n: 1 }), ordered ? [250] : [1, 250]);
    });
  }

  test(`${layout}: unacknowledged writes arrive and get no reply`, async (t) => {
    const { dbName, collectionName } = await holding(layout, []);
    // One connection, so a stray reply would be taken for the answer to the next command.
    const client = await connect({ maxPoolSize: 1 });
    t.after(() => client.close());
    const collection = client.db(dbName).collection(collectionName);
    const silent = { writeConcern: { w: 0 } };
    await collection.insertMany(readings(), { ...silent, ordered: false });
    await waitFor(async () => (await collection.countDocuments()) === COUNT);
    assert.equal((await collection.updateMany({}, INCREMENT, silent)).acknowledged, false);
    await waitFor(async () => (await collection.countDocuments({ n: 1 })) === COUNT);
  });
}

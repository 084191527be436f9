import assert from "node:assert/strict";
import { test } from "node:test";
import { client, contents, holding, ids, newCollection, reading, readings } from "../cluster.js";

const INCREMENT = { $inc: { n: 1 } };

function startSession(t) {
  const session = client.startSession();
  t.after(() => session.endSession());
  return session;
}

test("a causal session reads its writes on every shard", async (t) => {
  const collection = await holding("ranged", []);
  const session = startSession(t);
  for (const k of [1, 151, 299]) {
    await collection.insertOne(reading(k), { session });
    assert.ok(session.operationTime && session.clusterTime);
    assert.deepEqual(await collection.findOne({ _id: k }, { session }), reading(k));
  }
});

test("a transaction shows only once committed", async (t) => {
  const accounts = await holding("unsharded", readings([1, 2]));
  const ledger = await newCollection("unsharded");
  await startSession(t).withTransaction(async (session) => {
    await accounts.updateMany({}, INCREMENT, { session });
    await ledger.insertOne({ _id: 1 }, { session });
    assert.equal(await accounts.countDocuments({ n: 1 }, { session }), 2);
    assert.deepEqual([await ids(accounts, { n: 1 }), await ids(ledger)], [[], []]);
  });
  assert.deepEqual([await ids(accounts, { n: 1 }), await ids(ledger)], [[1, 2], [1]]);
});

test("an aborted transaction leaves nothing", async (t) => {
  const accounts = await holding("unsharded", readings([1, 2]));
  const failing = startSession(t).withTransaction(async (session) => {
    await accounts.deleteOne({ _id: 2 }, { session });
    await accounts.insertOne(reading(1), { session });
  });
  await assert.rejects(failing, { code: 11000 });
  assert.deepEqual(await ids(accounts), [1, 2]);
});

test("conflicting transactions are retried, and each counts once", async (t) => {
  const accounts = await holding("unsharded", readings([1]));
  async function deposit(session) {
    const { n } = await accounts.findOne({ _id: 1 }, { session });
    await accounts.updateOne({ _id: 1 }, { $set: { n: n + 1 } }, { session });
  }
  await Promise.all(Array.from({ length: 6 }, () => startSession(t).withTransaction(deposit)));
  assert.deepEqual(await accounts.findOne(), reading(1, { n: 6 }));
});

test("concurrent transfers between shards each count once, and no audit sees half of one", async (t) => {
  const keys = [1, 151, 299];
  const accounts = await holding("ranged", readings(keys));
  const transfer = (amount) => async (session) => {
    await accounts.updateOne({ k: keys[amount % 3] }, { $inc: { n: -amount } }, { session });
    await accounts.updateOne({ k: keys[(amount + 1) % 3] }, { $inc: { n: amount } }, { session });
  };
  async function audit(session) {
    let total = 0;
    for (const k of keys) total += (await accounts.findOne({ k }, { session })).n;
    return total;
  }
  const run = (work) => startSession(t).withTransaction(work);
  const amounts = [1, 2, 3, 4, 5, 6];
  const transfers = Promise.all(amounts.map((amount) => run(transfer(amount))));
  const [totals] = await Promise.all([Promise.all(amounts.map(() => run(audit))), transfers]);
  assert.deepEqual(totals, [0, 0, 0, 0, 0, 0]);
  const balances = (await contents(accounts)).map(({ n }) => n);
  assert.deepEqual(balances, [-2, 4, -2]);
});

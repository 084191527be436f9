// Chunks may move only at night.

const inHours = (hours) => new Date(Date.now() + hours * 3600_000).toTimeString().slice(0, 5);
const allow = (start, stop) =>
  config.settings.updateOne({ _id: "balancer" }, { $set: { activeWindow: { start, stop } } }, { upsert: true });
const rounds = () => Number(sh.isBalancerRunning().numBalancerRounds);

let refusal;
try {
  allow("11pm", "06:00");
} catch (error) {
  refusal = error;
}
assert.match(EJSON.stringify(refusal.errInfo), /23:00/);

allow(inHours(3), inHours(5));
fill(900, (index) => ({ device: index }));
data.createIndex({ device: 1 });
sh.shardCollection(namespace, { device: 1 });
until("the chunk has split", () => chunks().length > 1);
const before = rounds();
until("the balancer has looked again", () => rounds() >= before + 2);
same(Object.keys(distribution()), ["rs0"]);
assert.equal(sh.balancerCollectionStatus(namespace).firstComplianceViolation, "chunksImbalance");
assert.match(sh.status().value.balancer["Balancer active window is set between"], new RegExp(":"));

// All day but for an hour, which takes in midnight or the present, and mostly both.
allow(inHours(-1), inHours(-2));
balanced();
assertEven(3);
assert.equal(data.countDocuments(own), 900);

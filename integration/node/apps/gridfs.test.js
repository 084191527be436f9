import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { test } from "node:test";
import { GridFSBucket } from "mongodb";
import { chunksOf, move, newDatabase, shards, spread } from "../cluster.js";

const PIECE_BYTES = 16 * 1024;

test("GridFS keeps a file whose pieces lie on three shards", async () => {
  const db = await newDatabase();
  await spread(db.collection("fs.files"), { key: { _id: "hashed" } });
  const pieces = db.collection("fs.chunks");
  await pieces.createIndex({ files_id: 1, n: 1 }, { unique: true });
  const cuts = [20, 40].map((n) => ({ files_id: "large", n }));
  await spread(pieces, { key: { files_id: 1, n: 1 }, cuts });

  const bucket = new GridFSBucket(db, { chunkSizeBytes: PIECE_BYTES });
  const files = {
    empty: Buffer.alloc(0),
    large: randomBytes(60 * PIECE_BYTES + 5),
    small: randomBytes(9),
  };
  for (const [id, bytes] of Object.entries(files)) {
    await pipeline(Readable.from([bytes]), bucket.openUploadStream(`${id}.bin`, { id }));
  }
  await move(pieces, (await chunksOf(pieces))[1], shards[0]);
  for (const [id, bytes] of Object.entries(files)) {
    assert.ok(bytes.equals(await buffer(bucket.openDownloadStreamByName(`${id}.bin`))), id);
  }
  const [start, end] = [19 * PIECE_BYTES + 7, 41 * PIECE_BYTES + 3];
  const part = await buffer(bucket.openDownloadStream("large", { start, end }));
  assert.ok(files.large.subarray(start, end).equals(part));

  await bucket.rename("small", "tiny.bin");
  await bucket.delete("large");
  const names = await bucket
    .find()
    .sort("filename")
    .map((file) => file.filename)
    .toArray();
  assert.deepEqual(names, ["empty.bin", "tiny.bin"]);
  assert.equal(await pieces.countDocuments(), 1);

  await bucket.drop();
  assert.deepEqual(await db.listCollections().toArray(), []);
});

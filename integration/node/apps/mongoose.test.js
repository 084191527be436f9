// A small blog, written as for one replica set: its schemas say nothing of shard keys.

import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";
import mongoose from "mongoose";
import { chunksOf, move, newDatabase, shards, spread } from "../cluster.js";

const { Schema } = mongoose;
const authorSchema = new Schema({ name: { type: String, required: true }, team: Number });
const postSchema = new Schema({
  blog: Schema.Types.Mixed,
  title: { type: String, index: true },
  author: { type: Schema.Types.ObjectId, ref: "Author" },
  tags: [String],
  likes: { type: Number, default: 0 },
});
const BLOGS = Array.from({ length: 30 }, (_, blog) => blog);

describe("a Mongoose application", () => {
  let connection, Author, Post, posts;

  before(async () => {
    const db = await newDatabase();
    await spread(db.collection("authors"), { key: { team: 1 }, cuts: [{ team: 1 }, { team: 2 }] });
    posts = await spread(db.collection("posts"), { key: { blog: "hashed" } });
    connection = mongoose.createConnection(process.env.MONGODB_URI, { dbName: db.databaseName });
    Author = connection.model("Author", authorSchema);
    Post = connection.model("Post", postSchema);
    await Promise.all([Author.init(), Post.init()]);

    const authors = await Author.create(["a", "b", "c"].map((name, team) => ({ name, team })));
    await Post.insertMany(
      BLOGS.map((blog) => ({ blog, title: `post ${blog}`, author: authors[blog % 3] })),
    );
  });

  after(() => connection?.close());

  async function assertEachPostIsFoundOnce() {
    assert.deepEqual(
      (await Post.find().sort("blog")).map((post) => post.blog),
      BLOGS,
    );
    for (const blog of BLOGS) assert.equal(await Post.countDocuments({ blog }), 1);
  }

  test("saves, updates and deletes by _id alone", async () => {
    for (const blog of [100, 101, 102, 103]) {
      const post = await new Post({ blog, title: "draft" }).save();
      post.title = "final";
      post.tags.push("news");
      await post.save();
      const liked = await Post.findByIdAndUpdate(
        post.id,
        { $inc: { likes: 1 } },
        { returnDocument: "after" },
      );
      assert.deepEqual([liked.title, [...liked.tags], liked.likes], ["final", ["news"], 1]);
      await post.deleteOne();
      assert.equal(await Post.findById(post.id), null);
    }
  });

  test("notices a save over a newer version", async () => {
    const { id } = await Post.findOneAndUpdate({ blog: 7 }, { tags: ["a", "b"] });
    const [first, second] = [await Post.findById(id), await Post.findById(id)];
    first.tags = ["b"];
    await first.save();
    second.tags.set(1, "c");
    await assert.rejects(second.save(), mongoose.Error.VersionError);
  });

  test("populates across shards", async () => {
    const page = await Post.find().sort("-blog").skip(3).limit(6).populate("author");
    const expected = [26, 25, 24, 23, 22, 21].map((blog) => [blog, "abc"[blog % 3]]);
    assert.deepEqual(
      page.map((post) => [post.blog, post.author.name]),
      expected,
    );
  });

  describe("after syncIndexes has dropped the shard key's index", () => {
    before(async () => {
      assert.deepEqual(await Post.syncIndexes(), ["blog_hashed"]);
      assert.deepEqual((await Post.listIndexes()).map(({ name }) => name).sort(), [
        "_id_",
        "title_1",
      ]);
    });

    test("still routes", async () => {
      const post = await Post.create({ blog: 200 });
      assert.equal((await Post.findOneAndDelete({ blog: 200 })).id, post.id);
      await assertEachPostIsFoundOnce();
    });

    test("still refuses an array as the key", async () => {
      const refused = { name: "MongoServerError" };
      await assert.rejects(Post.create({ blog: [1, 2] }), refused);
      await assert.rejects(Post.updateOne({ blog: 1 }, { blog: [1, 2] }), refused);
      await assertEachPostIsFoundOnce();
    });

    // mongos itself fails this one: it moves nothing without the index.
    test("still moves chunks", async () => {
      const [chunk] = await chunksOf(posts);
      const recipient = shards.find((shard) => shard !== chunk.shard);
      await move(posts, chunk, recipient);
      assert.equal((await chunksOf(posts))[0].shard, recipient);
      await assertEachPostIsFoundOnce();
    });
  });
});

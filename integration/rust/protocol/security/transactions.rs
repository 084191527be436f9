//! Commits, snapshots and the clock, under access control.

use bson::{Document, doc};
use mongodb::Client;
use mongodb::error::Result;
use shardgate::Step;

use super::{Secured, Sets, admin, log_in, outcome, role, secured, spread};
use crate::harness::{driver_code, eventually, run};

/// Sets `n` on one document of each shard, by a filter that doesn't name its `_id`.
async fn set_on_both(client: &Client, database: &str, n: i32) -> Result<()> {
    let (c, mut session) =
        (client.database(database).collection::<Document>("c"), client.start_session().await?);
    let work = async |session: &mut mongodb::ClientSession| {
        for k in [-1, 1] {
            c.update_one(doc! { "k": k }, doc! { "$set": { "n": n } }).session(&mut *session).await?;
        }
        Ok(())
    };
    session.start_transaction().and_run2(work).await
}

async fn count(client: &Client, database: &str, n: i32) -> u64 {
    let mut session = client.start_session().snapshot(true).await.unwrap();
    let c = client.database(database).collection::<Document>("c");
    c.count_documents(doc! { "n": n }).session(&mut session).await.unwrap()
}

#[test]
fn a_user_needs_and_gains_no_privilege_for_a_commit_on_several_shards() {
    run(async {
        let cluster = secured().await;
        spread(&cluster.root, "joint").await;
        let privilege = doc! { "resource": { "db": "joint", "collection": "c" }, "actions": ["update"] };
        admin(&cluster.root, doc! { "createRole": "blind", "privileges": [privilege], "roles": [] }).await;
        let (blind, reader) = (
            cluster.user("blind", &[role("blind", "admin")]).await,
            cluster.user("joint_reader", &[role("read", "joint")]).await,
        );
        set_on_both(&blind, "joint", 1).await.unwrap();
        assert_eq!(count(&reader, "joint", 1).await, 2);
        assert_eq!(
            set_on_both(&reader, "joint", 2).await.map_err(|error| driver_code(&error)),
            Err(Some(13))
        );
        assert_eq!(count(&reader, "joint", 2).await, 0);
        assert_ne!(outcome(&blind.database("_shardgate"), doc! { "find": "commits" }).await, 0);
        assert_eq!(outcome(&blind.database("joint"), doc! { "find": "c" }).await, 13);
    });
}

#[test]
fn a_user_who_may_only_write_is_held_to_a_unique_index_across_shards() {
    run(async {
        let cluster = secured().await;
        spread(&cluster.root, "guarded").await;
        let index = doc! { "key": { "mail": 1 }, "name": "mail", "unique": true, "sparse": true };
        let root = cluster.root.database("guarded");
        assert_eq!(outcome(&root, doc! { "createIndexes": "c", "indexes": [index] }).await, 0);
        let privilege =
            doc! { "resource": { "db": "guarded", "collection": "c" }, "actions": ["insert", "update"] };
        admin(&cluster.root, doc! { "createRole": "scribe", "privileges": [privilege], "roles": [] }).await;
        let (scribe, reader) = (
            cluster.user("scribe", &[role("scribe", "admin")]).await,
            cluster.user("guarded_reader", &[role("read", "guarded")]).await,
        );
        let insert = async |client: &Client, k: i32, mail: &str| {
            let c = client.database("guarded").collection::<Document>("c");
            c.insert_one(doc! { "k": k, "mail": mail }).await.map(drop).map_err(|error| driver_code(&error))
        };
        assert_eq!(insert(&scribe, 5, "a").await, Ok(()));
        assert_eq!(insert(&scribe, -5, "a").await, Err(Some(11000)));
        assert_eq!(insert(&reader, -5, "b").await, Err(Some(13)));
        let c = scribe.database("guarded").collection::<Document>("c");
        let taken = c.update_many(doc! { "k": -1 }, doc! { "$set": { "mail": "a" } }).await.unwrap_err();
        assert_eq!(driver_code(&taken), Some(11000));
        c.update_one(doc! { "k": -1 }, doc! { "$set": { "mail": "b" } }).await.unwrap();
    });
}

#[test]
fn a_unique_id_and_a_key_change_need_no_right_to_delete() {
    run(async {
        let cluster = secured().await;
        spread(&cluster.root, "modest").await;
        admin(&cluster.root, doc! { "setUniqueIds": "modest.c", "uniqueIds": true }).await;
        let with = async |name: &str, actions: &[&str]| {
            let privilege = doc! { "resource": { "db": "modest", "collection": "c" }, "actions": actions };
            admin(&cluster.root, doc! { "createRole": name, "privileges": [privilege], "roles": [] }).await;
            cluster.user(name, &[role(name, "admin")]).await.database("modest").collection::<Document>("c")
        };
        let (inserter, editor) =
            (with("inserter", &["insert"]).await, with("editor", &["find", "update"]).await);
        let id = bson::oid::ObjectId::new();
        inserter.insert_one(doc! { "_id": id, "k": 5 }).await.unwrap();
        let taken = inserter.insert_one(doc! { "_id": id, "k": -5 }).await.unwrap_err();
        assert_eq!(driver_code(&taken), Some(11000));
        let rekey = async |c: &mongodb::Collection<Document>, k: i32| {
            c.update_one(doc! { "_id": id }, doc! { "$set": { "k": k } }).await
        };
        assert_eq!(rekey(&editor, -5).await.unwrap().modified_count, 1);
        let reader = with("onlooker", &["find"]).await;
        assert_eq!(driver_code(&rekey(&reader, 5).await.unwrap_err()), Some(13));
        assert_eq!(reader.count_documents(doc! { "_id": id, "k": -5 }).await.unwrap(), 1);
    });
}

#[test]
fn the_documented_role_is_enough_to_finish_and_to_redo_a_users_commit() {
    run(async {
        let cluster = Secured::start(Sets::start(&[1, 1]).await).await;
        admin(&cluster.root, doc! { "addShard": cluster.sets.sets[1].seed() }).await;
        admin(&cluster.root, doc! { "balancerStop": 1 }).await;
        spread(&cluster.root, "redone").await;
        let (user, direct) = (
            cluster.user("app", &[role("readWrite", "redone")]).await,
            log_in(&cluster.sets.uri(1), "root").await,
        );
        for (n, is_lost) in [(1, false), (2, true)] {
            let stop = cluster.proxy.stop_at("redone.c", Step::Before("commit participant"));
            let finishing = async {
                stop.reached().await;
                if is_lost {
                    outcome(
                        &direct.database("admin"),
                        doc! { "killAllSessions": [{ "user": "app", "db": "admin" }] },
                    )
                    .await;
                }
                // The commit's own task stands still, so a sweep has to finish it.
                eventually("the commit is whole", async || {
                    let c = direct.database("redone").collection::<Document>("c");
                    c.count_documents(doc! { "n": n }).await.unwrap() == 1
                })
                .await;
                drop(stop);
            };
            tokio::join!(set_on_both(&user, "redone", n), finishing).0.unwrap();
            assert_eq!(count(&user, "redone", n).await, 2);
        }
    });
}

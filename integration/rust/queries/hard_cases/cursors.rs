//! Cursors across connections, sessions, proxies and members. The largest replies are under `wire`.

use bson::{Document, doc};
use shardgate::Proxy;

use super::ranged;
use crate::harness::socket::{batch, session};
use crate::harness::{Cluster, Socket, code, eventually, run, shared, sorted_ids};

fn two_hundred() -> impl Iterator<Item = Document> {
    (0..200).map(|k| doc! { "_id": k, "k": k })
}

#[test]
fn a_cursor_outlives_its_connection_but_belongs_to_its_session_and_proxy() {
    run(async {
        let db = ranged("hard_get_more", two_hundred()).await;
        let second = shared().await.another_proxy().await;
        let other = shared().await.shards.db(&second, &db.name).await;
        let lsid = session();
        let find = doc! { "find": "c", "batchSize": 50, "lsid": &lsid };
        let (mut seen, mut id) = batch(&db.ok(find.clone()).await);
        let (_, other_id) = batch(&other.ok(find).await);
        let get_more =
            |id: i64, lsid| doc! { "getMore": id, "collection": "c", "batchSize": 50, "lsid": lsid };

        assert_eq!(code(&other.reply(get_more(id, lsid.clone())).await), Some(43));
        assert!(code(&db.reply(get_more(id, session())).await).is_some());
        while id != 0 {
            let (more, next) = batch(&db.ok(get_more(id, lsid.clone())).await);
            seen.extend(more);
            id = next;
        }
        assert_eq!(sorted_ids(&seen), Vec::from_iter(0..200));

        let killed = other.ok(doc! { "killCursors": "c", "cursors": [other_id], "lsid": &lsid }).await;
        assert_eq!(killed.get_array("cursorsKilled").unwrap(), &[other_id.into()]);
        assert_eq!(code(&other.reply(get_more(other_id, lsid)).await), Some(43));
        eventually("the shards' cursors are closed", async || db.open_cursors("c").await == 0).await;
        second.shutdown().await;
    });
}

#[test]
fn an_idle_cursor_times_out_and_leaves_nothing_on_the_shards() {
    run(async {
        let name = ranged("hard_idle_cursor", two_hundred()).await.name;
        let shards = &shared().await.shards;
        let mut settings = shards.settings();
        settings.cursor_timeout_ms = 200;
        let proxy = Proxy::start(settings).await.unwrap();
        let db = shards.db(&proxy, &name).await;
        let (_, id) = batch(&db.ok(doc! { "find": "c", "sort": { "_id": 1 }, "batchSize": 2 }).await);
        eventually("the shards' cursors are closed", async || db.open_cursors("c").await == 0).await;
        assert_eq!(code(&db.reply(doc! { "getMore": id, "collection": "c" }).await), Some(43));
        proxy.shutdown().await;
    });
}

#[test]
fn an_idle_cursor_lives_for_as_long_as_its_session_is_in_use() {
    run(async {
        let name = ranged("hard_busy_session", two_hundred()).await.name;
        let shards = &shared().await.shards;
        let mut settings = shards.settings();
        settings.cursor_timeout_ms = 3000;
        let proxy = Proxy::start(settings).await.unwrap();
        let (db, busy, idle) = (shards.db(&proxy, &name).await, session(), session());
        let find =
            |lsid| doc! { "find": "c", "filter": { "k": { "$lt": 100 } }, "batchSize": 2, "lsid": lsid };
        let (kept, lost) = (batch(&db.ok(find(&busy)).await).1, batch(&db.ok(find(&idle)).await).1);
        eventually("the later cursor has timed out", async || {
            db.ok(doc! { "ping": 1, "lsid": &busy }).await;
            db.open_cursors("c").await < 2
        })
        .await;

        let more = |id, lsid| doc! { "getMore": id, "collection": "c", "batchSize": 2, "lsid": lsid };
        assert_eq!(code(&db.reply(more(lost, &idle)).await), Some(43));
        assert_eq!(batch(&db.ok(more(kept, &busy)).await).0.len(), 2);
        eventually("it ends with its session's use", async || db.open_cursors("c").await == 0).await;
        proxy.shutdown().await;
    });
}

#[test]
fn a_read_preference_holds_for_the_find_and_its_get_mores() {
    run(async {
        let cluster = Cluster::start(&[2, 2]).await;
        let db = cluster.db("app").await;
        db.ranged("c", "k", &[100]).await;
        db.ok(doc! { "insert": "c", "documents": Vec::from_iter(two_hundred()), "writeConcern": { "w": 2 } })
            .await;
        let mut members = Vec::new();
        for member in cluster.shards.sets.iter().flat_map(|set| set.members()) {
            let mut socket = Socket::connect(member.address()).await;
            socket.ok(&db.name, doc! { "profile": 2 }).await;
            members.push(socket);
        }

        let lsid = session();
        let find =
            doc! { "find": "c", "batchSize": 10, "lsid": &lsid, "$readPreference": { "mode": "secondary" } };
        assert_eq!(sorted_ids(&db.query(find).await), Vec::from_iter(0..200));
        for member in &mut members {
            let secondary = member.ok("admin", doc! { "hello": 1 }).await.get_bool("secondary").unwrap();
            let profile = doc! {
                "find": "system.profile",
                "filter": { "ns": db.ns("c") },
                "$readPreference": { "mode": "nearest" },
            };
            let seen = member.query(&db.name, profile).await;
            let saw = |op| seen.iter().any(|entry| entry.get_str("op").unwrap() == op);
            assert_eq!((saw("query"), saw("getmore")), (secondary, secondary));
        }
        cluster.proxy.shutdown().await;

        let mut settings = cluster.shards.settings();
        settings.failover_wait_ms = 2000;
        let impatient = Proxy::start(settings).await.unwrap();
        let nowhere =
            doc! { "find": "c", "$readPreference": { "mode": "secondary", "tags": [{ "site": "moon" }] } };
        assert_eq!(code(&cluster.shards.db(&impatient, &db.name).await.reply(nowhere).await), Some(133));
        impatient.shutdown().await;
    });
}

//! A collection's data stays where it is while a client uses it on a shard itself.

use bson::{Document, doc};
use mongodb::Client;
use shardgate::{Proxy, Step};
use tokio::net::TcpStream;

use super::{around, entry, saved};
use crate::harness::{Cluster, Db, code, connect, eventually, http_get, number, rows, run};
use crate::moving::move_guards::{ask_move, listed};
use crate::moving::moves::hundred;
use crate::operating::commands::on;

/// Two shards. `app.c` is sharded, and all on rs0.
async fn start() -> (Cluster, Db) {
    let cluster =
        Cluster::start_with(&[1, 1], |settings| settings.http = Some(([127, 0, 0, 1], 0).into())).await;
    let db = cluster.db("app").await;
    db.shard("c", doc! { "k": 1 }).await;
    db.insert("c", hundred()).await;
    (cluster, db)
}

/// A client that is connected to a shard, and has used no collection.
async fn stranger(cluster: &Cluster, shard: usize, name: &str) -> Client {
    let client = connect(&format!("{}&appName={name}", cluster.shards.sets[shard].uri())).await;
    client.database("admin").run_command(doc! { "ping": 1 }).await.unwrap();
    client
}

/// A client that is connected to a secondary of rs0 alone.
async fn on_secondary(cluster: &Cluster, name: &str) -> Client {
    let set = &cluster.shards.sets[0];
    let primary = set.primary().await.unwrap().address();
    let secondary = set.members().iter().find(|member| member.address() != primary).unwrap().address();
    connect(&format!("mongodb://{secondary}/?directConnection=true&appName={name}")).await
}

async fn profiler(db: &Db, shard: usize) -> Document {
    db.direct(shard).run_command(doc! { "profile": -1 }).await.unwrap()
}

async fn await_watch(db: &Db, shard: usize, collection: &str) {
    let name = format!("\"{}\"", db.ns(collection));
    eventually("the collection is watched", async || profiler(db, shard).await.to_string().contains(&name))
        .await;
}

async fn await_pause(db: &Db) {
    eventually("the job waits for the client", async || {
        let jobs = rows(&db.admin(doc! { "clusterStatus": 1 }).await, "jobs");
        jobs.iter().any(|job| job.get_str("step").is_ok_and(|step| step == "await direct clients"))
    })
    .await;
}

async fn is_as_found(db: &Db) -> bool {
    let (setting, names) = (profiler(db, 0).await, db.direct(0).list_collection_names().await.unwrap());
    number(&setting, "was") == 0
        && !setting.contains_key("filter")
        && !names.contains(&"system.profile".into())
}

#[test]
fn one_direct_write_keeps_a_move_from_starting_until_its_client_has_gone() {
    run(async {
        let (cluster, db) = start().await;
        let till = stranger(&cluster, 0, "till").await;
        await_watch(&db, 0, "c").await;
        till.database("app").collection("c").insert_one(doc! { "_id": 100, "k": 5 }).await.unwrap();
        let moving = ask_move(&db, 0, 1);
        await_pause(&db).await;
        assert!(listed(&db, "waiting").await.get_str("waitsFor").unwrap().contains("directly"));
        assert_eq!(db.names_on(1).await, Vec::<String>::new());

        let named = r#""till" at 127.0.0.1 writes on rs0"#;
        let (status, (exit, diagnosis, _)) = (on(&db, &["status"]).await.1, on(&db, &["doctor"]).await);
        assert!(status.contains(named), "{status}");
        assert!(
            exit == 3 && diagnosis.contains("app.c: direct-client") && diagnosis.contains(named),
            "{diagnosis}"
        );
        let page = cluster.proxy.page_url().unwrap();
        let port =
            TcpStream::connect(page.trim_start_matches("http://").trim_end_matches('/')).await.unwrap();
        let metrics = http_get(port, "/metrics", "").await.1;
        let series = r#"shardgate_direct_clients{shard="rs0",host="127.0.0.1",app_name="till"} 1"#;
        assert!(metrics.contains(series), "{metrics}");
        // A move that only waits is in the way of no other job.
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "v": 1 }, "name": "v" }] }).await;

        till.shutdown().await;
        assert_eq!(code(&moving.await.unwrap()), None);
        assert_eq!(db.counts("c").await, [0, 101]);
        cluster.proxy.shutdown().await;
        assert!(is_as_found(&db).await);
    });
}

#[test]
fn a_client_that_appears_during_a_copy_pauses_it_until_an_operator_overrules() {
    run(async {
        let (cluster, db) = start().await;
        db.insert("plain", hundred()).await;
        db.shard("other", doc! { "k": 1 }).await;
        let jobs = [
            ("c", doc! { "reshardCollection": "app.c", "key": { "_id": "hashed" } }),
            ("plain", doc! { "moveCollection": "app.plain", "toShard": "rs1" }),
        ];
        let report = stranger(&cluster, 0, "report").await;
        for (name, command) in jobs {
            let stop = cluster.proxy.stop_at(&db.ns(name), Step::Copied);
            let job = db.start(command);
            stop.reached().await;
            report.database("app").collection::<Document>(name).find_one(doc! {}).await.unwrap();
            drop(stop);
            await_pause(&db).await;
            db.insert(name, [doc! { "_id": 100, "k": 100 }]).await;
            // Another collection moves between the same shards meanwhile.
            if name == "c" {
                db.move_key("other", doc! { "k": 0 }, 1).await;
            }
            assert!(!job.is_finished());

            assert_eq!(on(&db, &["moves", "--allow-direct-clients", &db.ns(name)]).await.0, 0);
            assert_eq!(code(&job.await.unwrap()), None);
            assert_eq!(db.find(name, doc! {}).await.len(), 101);
        }
        let status = on(&db, &["status"]).await.1;
        assert!(status.contains("app.c moves in spite of direct clients"), "{status}");

        assert_eq!(on(&db, &["moves", "--await-direct-clients", "app.c"]).await.0, 0);
        eventually("a client of a spread collection is named", async || {
            report.database("app").collection::<Document>("c").count_documents(doc! {}).await.unwrap();
            on(&db, &["status"]).await.1.contains(r#""report" at 127.0.0.1 reads on rs0"#)
        })
        .await;
        let bad = [
            (118, doc! { "setAllowDirectClients": "app.misspelt", "allowDirectClients": true }),
            (40414, doc! { "setAllowDirectClients": "app.c" }),
        ];
        db.expect_codes("admin", bad).await;
    });
}

#[test]
fn other_collections_monitoring_and_a_passing_shell_stop_no_move_for_long() {
    run(async {
        let (cluster, db) = start().await;
        let (agent, shell) = (stranger(&cluster, 0, "agent").await, stranger(&cluster, 0, "mongosh").await);
        await_watch(&db, 0, "c").await;
        let app = agent.database("app");
        app.collection("unsharded").insert_one(doc! {}).await.unwrap();
        app.run_command(doc! { "listIndexes": "c" }).await.unwrap();
        app.collection::<Document>("c").aggregate([doc! { "$collStats": { "count": {} } }]).await.unwrap();
        around(&db, 0).find_one(doc! {}).await.unwrap();
        shell.database("app").collection::<Document>("c").find_one_and_delete(doc! { "k": 1 }).await.unwrap();

        let moving = ask_move(&db, 0, 1);
        await_pause(&db).await;
        let named = rows(&db.listing("c").await.unwrap(), "directClients");
        let expected = doc! { "shard": 0, "host": "127.0.0.1", "appName": "mongosh", "writes": true };
        assert_eq!(named, [expected]);
        // Both stay connected.
        assert_eq!(code(&moving.await.unwrap()), None);
    });
}

#[test]
fn the_profiler_is_put_back_after_a_crash_and_an_operators_own_is_left_alone() {
    run(async {
        let (cluster, db) = start().await;
        let own = cluster.db("own").await;
        own.direct(0).run_command(doc! { "profile": 1, "filter": { "op": "none" } }).await.unwrap();
        let before = profiler(&own, 0).await.get("filter").cloned();
        own.shard("c", doc! { "k": 1 }).await;
        let agent = stranger(&cluster, 0, "agent").await;
        own.move_key("c", doc! { "k": 0 }, 1).await;
        let diagnosis = on(&db, &["doctor"]).await.1;
        assert!(diagnosis.contains("own: its profiler is in use on rs0"), "{diagnosis}");

        await_watch(&db, 0, "c").await;
        let Cluster { proxy, shards } = cluster;
        drop(proxy);
        agent.shutdown().await;
        let _successor = Proxy::start(shards.settings()).await.unwrap();
        eventually("the profiler is as it was found", async || is_as_found(&db).await).await;
        let after = profiler(&own, 0).await;
        assert_eq!((number(&after, "was"), after.get("filter").cloned()), (1, before));
    });
}

#[test]
fn a_paused_move_saves_a_direct_write_to_a_copy_before_it_copies_over_it() {
    run(async {
        let (cluster, db) = start().await;
        let till = stranger(&cluster, 1, "till").await;
        let copied = cluster.proxy.stop_at("app.c", Step::Copied);
        let _moving = ask_move(&db, 0, 1);
        copied.reached().await;
        await_watch(&db, 1, "c").await;
        let update = |v: i32| doc! { "$set": { "v": v } };
        till.database("app")
            .collection::<Document>("c")
            .update_one(doc! { "k": 5 }, update(2))
            .await
            .unwrap();
        eventually("it is named", async || db.listing("c").await.unwrap().contains_key("directClients"))
            .await;
        db.collection("c").update_one(doc! { "k": 5 }, update(3)).await.unwrap();
        drop(copied);
        eventually("the copy is caught up", async || {
            db.stored(1, "c").await.iter().any(|own| number(own, "v") == 3)
        })
        .await;
        assert_eq!(saved(&db).await, [entry("updated", doc! { "_id": 5, "k": 5, "v": 2 })]);
        assert_eq!(db.owners("c").await, [0]);
    });
}

#[test]
fn readers_of_a_secondary_and_of_a_view_are_named() {
    run(async {
        let cluster = Cluster::start(&[2]).await;
        let db = cluster.db("app").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.ok(doc! { "create": "open", "viewOn": "c", "pipeline": [] }).await;
        let analyst = on_secondary(&cluster, "analyst").await;
        let is_named = async |client: &Client, collection, name: &str| {
            client.database("app").collection::<Document>(collection).find_one(doc! {}).await.unwrap();
            let named = rows(&db.listing("c").await.unwrap(), "directClients");
            named.iter().any(|own| own.get_str("appName").unwrap() == name)
        };
        eventually("the secondary's reader is named", async || is_named(&analyst, "c", "analyst").await)
            .await;
        let viewer = stranger(&cluster, 0, "viewer").await;
        eventually("the view's reader is named", async || is_named(&viewer, "open", "viewer").await).await;

        cluster.proxy.shutdown().await;
        let setting = analyst.database("app").run_command(doc! { "profile": -1 }).await.unwrap();
        assert!(number(&setting, "was") == 0 && !setting.contains_key("filter"), "{setting}");
    });
}

#[test]
fn reads_that_a_primary_mirrors_to_its_secondaries_name_nobody() {
    run(async {
        let cluster = Cluster::start(&[2]).await;
        let db = cluster.db("app").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.insert("c", hundred()).await;
        let admin = stranger(&cluster, 0, "agent").await.database("admin");
        admin.run_command(doc! { "setParameter": 1, "mirrorReads": { "samplingRate": 1.0 } }).await.unwrap();
        let analyst = on_secondary(&cluster, "analyst").await;
        let is_watched = async || {
            analyst.database("app").run_command(doc! { "profile": -1 }).await.unwrap().contains_key("filter")
        };
        eventually("the secondary is watched", is_watched).await;

        // The profiler cuts the second command short, and so loses its mark.
        for filter in [doc! { "k": 1 }, doc! { "k": { "$in": Vec::from_iter(0..20_000) } }] {
            db.find("c", filter.clone()).await;
            db.collection("c").update_one(filter, doc! { "$set": { "v": 1 } }).await.unwrap();
        }
        eventually("the secondary has run them", async || {
            let status = admin.run_command(doc! { "serverStatus": 1, "mirroredReads": 1 }).await.unwrap();
            let reads = status.get_document("mirroredReads").unwrap();
            number(reads, "sent") >= 4 && reads.get("pending").is_none_or(|_| number(reads, "pending") == 0)
        })
        .await;
        // The look that finds this read has seen the earlier ones too.
        analyst.database("app").collection::<Document>("c").find_one(doc! {}).await.unwrap();
        let named = async || rows(&db.listing("c").await.unwrap(), "directClients");
        let expected = doc! { "shard": 0, "host": "127.0.0.1", "appName": "analyst", "writes": false };
        eventually("the real reader is named", async || named().await.contains(&expected)).await;
        assert_eq!(named().await, [expected]);

        let nameless = connect(&cluster.shards.sets[0].uri()).await;
        eventually("a reader without an appName is named too", async || {
            nameless.database("app").collection::<Document>("c").find_one(doc! {}).await.unwrap();
            named().await.len() == 2
        })
        .await;
    });
}

//! The same commands as the same users, on the proxy and on a real mongos.

use bson::{Document, doc};
use mongodb::Client;
use shardgate::dev::{ReplicaSet, Server};

use super::{PASSWORD, add_root, admin, key_file, log_in, outcome, role, secured, spread};
use crate::harness::{Pki, connect, run};

const DATABASE: &str = "table";

/// In an order that lets each find what it needs. Slow ones name a collection that doesn't exist.
fn commands() -> Vec<(&'static str, Document)> {
    let pipeline = |subject: bson::Bson, stages: Vec<Document>| doc! { "aggregate": subject, "pipeline": stages, "cursor": {} };
    let join =
        |from: &str| doc! { "$lookup": { "from": from, "localField": "k", "foreignField": "k", "as": "j" } };
    let update =
        |query: Document, upsert: bool| doc! { "q": query, "u": { "$set": { "n": 1 } }, "upsert": upsert };
    let on_data = [
        doc! { "find": "c" },
        doc! { "find": "c", "filter": { "k": 1 } },
        doc! { "find": "c", "filter": { "k": { "$in": [] } } },
        doc! { "find": "v" },
        doc! { "find": "system.views" },
        doc! { "count": "c" },
        doc! { "distinct": "c", "key": "k" },
        doc! { "explain": { "find": "v" } },
        doc! { "explain": { "delete": "c", "deletes": [{ "q": {}, "limit": 0 }] } },
        pipeline("c".into(), vec![doc! { "$group": { "_id": "$k" } }]),
        pipeline("c".into(), vec![join("v")]),
        pipeline("c".into(), vec![doc! { "$limit": 1 }, doc! { "$unionWith": "c" }]),
        pipeline("c".into(), vec![doc! { "$out": "copy" }]),
        pipeline("c".into(), vec![doc! { "$out": { "db": "elsewhere", "coll": "copy" } }]),
        pipeline("c".into(), vec![doc! { "$match": { "k": 99 } }, doc! { "$merge": { "into": "c" } }]),
        pipeline("c".into(), vec![doc! { "$collStats": { "count": {} } }]),
        pipeline("c".into(), vec![doc! { "$indexStats": {} }]),
        pipeline("c".into(), vec![doc! { "$changeStream": {} }]),
        pipeline(1.into(), vec![doc! { "$changeStream": {} }]),
        pipeline(1.into(), vec![doc! { "$documents": [{ "k": 1 }] }, join("c")]),
        doc! { "insert": "c", "documents": [{ "k": -7 }, { "k": 7 }] },
        doc! { "insert": "c", "documents": [{ "k": 8 }], "bypassDocumentValidation": true },
        doc! { "update": "c", "updates": [update(doc! { "k": 1 }, true)] },
        doc! { "update": "c", "updates": [update(doc! { "_id": 1 }, false)] },
        doc! { "update": "c", "updates": [update(doc! { "_id": 77 }, false)] },
        doc! { "findAndModify": "c", "query": { "k": 1 }, "update": { "$set": { "n": 2 } } },
        doc! { "delete": "c", "deletes": [{ "q": { "k": 7 }, "limit": 0 }] },
        doc! { "listCollections": 1 },
        doc! { "listIndexes": "c" },
        doc! { "collStats": "c" },
        doc! { "dbStats": 1 },
        doc! { "dataSize": "table.c" },
        doc! { "validate": "c" },
        doc! { "planCacheClear": "c" },
        doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1 }, "name": "k_1" }] },
        doc! { "createIndexes": "c", "indexes": [{ "key": { "n": 1 }, "name": "n" }] },
        doc! { "dropIndexes": "c", "index": "n" },
        doc! { "collMod": "c", "validationLevel": "moderate" },
        doc! { "create": "w", "viewOn": "c", "pipeline": [] },
        doc! { "create": "x", "viewOn": "c", "pipeline": [{ "$unionWith": { "coll": "c", "pipeline": [{ "$indexStats": {} }] } }] },
        doc! { "collMod": "v", "viewOn": "c", "pipeline": [] },
        doc! { "drop": "w" },
        doc! { "usersInfo": 1 },
        doc! { "createUser": "intruder", "pwd": "x", "roles": [] },
        doc! { "splitVector": "table.c", "keyPattern": { "k": 1 }, "maxChunkSize": 1 },
    ];
    let on_config = [
        doc! { "find": "chunks" },
        doc! { "count": "shards" },
        doc! { "explain": { "find": "chunks" } },
        pipeline("collections".into(), vec![join("chunks")]),
        pipeline("chunks".into(), vec![doc! { "$collStats": {} }]),
        doc! { "listCollections": 1 },
        doc! { "update": "settings", "updates": [{ "q": { "_id": "balancer" }, "u": { "$set": { "stopped": true } } }] },
        doc! { "delete": "settings", "deletes": [{ "q": { "_id": "chunksize" }, "limit": 1 }] },
        doc! { "update": "collections", "updates": [{ "q": { "_id": "table.c" }, "u": { "$set": { "noBalance": true } } }] },
    ];
    let (name, none, key) = ("table.c", "table.none", doc! { "k": 1 });
    let on_admin = [
        doc! { "ping": 1 },
        doc! { "serverStatus": 1 },
        doc! { "listDatabases": 1 },
        doc! { "listDatabases": 1, "authorizedDatabases": false },
        doc! { "getCmdLineOpts": 1 },
        doc! { "currentOp": 1 },
        pipeline(1.into(), vec![doc! { "$currentOp": { "allUsers": true } }]),
        pipeline(1.into(), vec![doc! { "$shardedDataDistribution": {} }]),
        pipeline(1.into(), vec![doc! { "$changeStream": { "allChangesForCluster": true } }]),
        doc! { "killOp": 1, "op": "rs1:2000000000" },
        doc! { "killAllSessions": [{ "user": "nobody", "db": "admin" }] },
        doc! { "refreshSessions": [] },
        doc! { "find": "system.users" },
        doc! { "setParameter": 1, "quiet": false },
        doc! { "listShards": 1 },
        doc! { "addShard": "no seed" },
        doc! { "removeShard": "none" },
        doc! { "addShardToZone": "none", "zone": "z" },
        doc! { "removeShardFromZone": "none", "zone": "z" },
        doc! { "updateZoneKeyRange": name, "min": { "k": 0 }, "max": { "k": 1 }, "zone": "none" },
        doc! { "enableSharding": DATABASE },
        doc! { "shardCollection": name, "key": &key },
        doc! { "refineCollectionShardKey": none, "key": &key },
        doc! { "reshardCollection": none, "key": &key },
        doc! { "abortReshardCollection": none },
        doc! { "unshardCollection": none },
        doc! { "moveCollection": none, "toShard": "rs1" },
        doc! { "analyzeShardKey": none, "key": &key },
        doc! { "movePrimary": DATABASE, "to": "none" },
        doc! { "split": name, "middle": { "k": 100 } },
        doc! { "mergeAllChunksOnShard": none, "shard": "rs1" },
        doc! { "mergeChunks": name, "bounds": [{ "k": 0 }, { "k": bson::Bson::MaxKey }] },
        doc! { "clearJumboFlag": name, "find": &key },
        doc! { "moveChunk": name, "find": &key, "to": "rs1" },
        doc! { "moveRange": name, "min": { "k": 0 }, "toShard": "none" },
        doc! { "setAllowMigrations": name, "allowMigrations": true },
        doc! { "configureCollectionBalancing": name, "chunkSize": 64 },
        doc! { "balancerStop": 1 },
        doc! { "balancerStatus": 1 },
        doc! { "balancerCollectionStatus": name },
        doc! { "flushRouterConfig": 1 },
        doc! { "renameCollection": name, "to": "table.d" },
        doc! { "renameCollection": "table.d", "to": name, "dropTarget": true },
    ];
    let mut all = Vec::from_iter(on_data.map(|command| (DATABASE, command)));
    all.extend(
        on_config
            .map(|command| ("config", command))
            .into_iter()
            .chain(on_admin.map(|command| ("admin", command))),
    );
    all
}

async fn users(root: &Client, uri: &str) -> Vec<(&'static str, Client)> {
    spread(root, DATABASE).await;
    root.database(DATABASE).run_command(doc! { "create": "v", "viewOn": "c", "pipeline": [] }).await.unwrap();
    let mut users = vec![("anonymous", connect(uri).await)];
    for (name, database) in [("read", DATABASE), ("readWrite", DATABASE), ("clusterAdmin", "admin")] {
        admin(root, doc! { "createUser": name, "pwd": PASSWORD, "roles": [role(name, database)] }).await;
        users.push((name, log_in(uri, name).await));
    }
    users
}

#[test]
fn the_proxy_refuses_exactly_what_mongos_refuses() {
    run(async {
        let folder = Pki::new();
        let key = key_file(&folder, "key");
        let start =
            async |name, role| ReplicaSet::start_with(name, 1, &[role, "--keyFile", &key]).await.unwrap();
        let (config, first, second) = tokio::join!(
            start("meta", "--configsvr"),
            start("rs0", "--shardsvr"),
            start("rs1", "--shardsvr")
        );
        let mongos = Server::mongos_with(&config.seed(), &["--keyFile", &key]).await.unwrap();
        add_root(&mongos.uri()).await;
        let (real_root, cluster) = (log_in(&mongos.uri(), "root").await, secured().await);
        for command in [
            doc! { "balancerStop": 1 },
            doc! { "addShard": first.seed() },
            doc! { "addShard": second.seed() },
            doc! { "enableSharding": DATABASE, "primaryShard": "rs0" },
        ] {
            admin(&real_root, command).await;
        }
        let (real, ours) =
            (users(&real_root, &mongos.uri()).await, users(&cluster.root, &cluster.uri()).await);

        let (mut wrong, mut refusals) = (Vec::new(), 0);
        let last = [doc! { "drop": "c" }, doc! { "dropDatabase": 1 }].map(|command| (DATABASE, command));
        for (database, command) in commands().into_iter().chain(last) {
            for ((user, real), (_, ours)) in real.iter().zip(&ours) {
                let (real, ours) = (real.database(database), ours.database(database));
                let (expected, found) =
                    tokio::join!(outcome(&real, command.clone()), outcome(&ours, command.clone()));
                refusals += usize::from(expected == 13);
                // Older versions lack some of these commands, and a command that fails otherwise isn't allowed either.
                if (expected == 13 && found == 0) || (expected == 0 && found == 13) {
                    wrong.push(format!(
                        "{user}: {command} on {database} gave {found}, and {expected} on mongos"
                    ));
                }
            }
        }
        assert!(wrong.is_empty() && refusals > 200, "{refusals} refusals\n{}", wrong.join("\n"));

        for (user, client) in &ours {
            let expected = if *user == "clusterAdmin" { 0 } else { 13 };
            for name in ["clusterStatus", "listMoves", "listDirectClients", "checkCluster"] {
                assert_eq!(
                    outcome(&client.database("admin"), doc! { name: 1 }).await,
                    expected,
                    "{user} {name}"
                );
            }
        }
        for command in [doc! { "find": "gate" }, doc! { "drop": "routing" }, doc! { "dropDatabase": 1 }] {
            assert_eq!(outcome(&cluster.root.database("_shardgate"), command).await, 13);
        }
    });
}

//! Restoring users, with the commands that mongorestore sends.

use bson::{Document, doc};
use futures_util::TryStreamExt;

use super::{PASSWORD, Secured, Sets, admin, log_in, outcome, role};
use crate::harness::run;

#[test]
fn a_restore_of_users_reaches_every_shard_and_spares_the_proxys_account() {
    run(async {
        let cluster = Secured::start(Sets::start(&[1, 1]).await).await;
        let (root, database) = (&cluster.root, cluster.root.database("admin"));
        admin(root, doc! { "addShard": cluster.sets.sets[1].seed() }).await;
        let restorer = cluster.user("restorer", &[role("restore", "admin")]).await;
        let writer = cluster.user("writer", &[role("readWriteAnyDatabase", "admin")]).await;
        admin(root, doc! { "createUser": "dumped", "pwd": PASSWORD, "roles": ["readAnyDatabase"] }).await;
        // The dump is from before there was a proxy.
        let users = database.collection::<Document>("system.users");
        let dump: Vec<_> =
            users.find(doc! { "user": { "$ne": "shardgate" } }).await.unwrap().try_collect().await.unwrap();
        admin(root, doc! { "dropUser": "dumped" }).await;
        admin(root, doc! { "createUser": "later", "pwd": PASSWORD, "roles": [] }).await;
        admin(&restorer, doc! { "insert": "tempusers", "documents": &dump }).await;
        admin(&restorer, doc! { "create": "temproles" }).await;
        let merge = doc! {
            "_mergeAuthzCollections": 1, "tempUsersCollection": "admin.tempusers",
            "tempRolesCollection": "admin.temproles", "drop": true, "db": "",
        };
        assert_eq!(outcome(&writer.database("admin"), merge.clone()).await, 13);
        admin(&restorer, merge).await;

        let left = database.collection::<Document>("tempusers").count_documents(doc! {}).await.unwrap();
        assert_eq!(left, dump.len() as u64);
        let list = doc! { "listDatabases": 1 };
        for uri in [cluster.uri(), cluster.sets.uri(1)] {
            assert_eq!(outcome(&log_in(&uri, "dumped").await.database("admin"), list.clone()).await, 0);
            assert_eq!(outcome(&log_in(&uri, "later").await.database("admin"), list.clone()).await, 18);
        }
        // The start checks the account's password and privileges.
        shardgate::Proxy::start(cluster.sets.settings()).await.unwrap().shutdown().await;
    });
}

//! The catalog follows a replica set whose members are replaced.

use bson::{Bson, doc};
use shardgate::{Proxy, Recovery};

use super::*;
use crate::harness::run;
use crate::operating::operator::says;

/// Retries while the last configuration is still spreading.
pub async fn reconfigure(primary: &Server, edit: impl Fn(&mut Vec<Bson>)) {
    eventually("the set takes the configuration", async || {
        let mut socket = Socket::connect(primary.address()).await;
        let reply = socket.ok("admin", doc! { "replSetGetConfig": 1 }).await;
        let mut config = reply.get_document("config").unwrap().clone();
        config.insert("version", number(&config, "version") + 1);
        config.remove("term");
        edit(config.get_array_mut("members").unwrap());
        code(&socket.command("admin", doc! { "replSetReconfig": config }).await).is_none()
    })
    .await;
}

/// Puts a new member in the place of a set's only one.
async fn replace(set: &str, old: &Server, id: i64) -> Server {
    let new = Server::mongod(&["--replSet", set]).await.unwrap();
    reconfigure(old, |members| members.push(doc! { "_id": id, "host": new.address().to_string() }.into()))
        .await;
    eventually("the new member is elected", async || {
        let mut socket = Socket::connect(new.address()).await;
        code(&socket.command("admin", doc! { "replSetStepUp": 1 }).await).is_none()
    })
    .await;
    await_primary(&new).await;
    reconfigure(&new, |members| members.retain(|own| number(own.as_document().unwrap(), "_id") == id)).await;
    old.kill();
    new
}

/// A start waits this long for rs1 at an address that it has left.
fn impatient(first: &Server) -> Settings {
    let mut settings = settings_for("rs0", first.address());
    settings.failover_wait_ms = 5000;
    settings
}

#[test]
fn the_catalog_follows_members_and_an_operator_corrects_what_it_has_missed() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        let old = |set: usize| &shards.sets[set].members()[0];
        let (first, second) = tokio::join!(replace("rs0", old(0), 1), replace("rs1", old(1), 1));
        let hosts = async |db: &Db| {
            let listed = db.config("shards", doc! {}).await;
            Vec::from_iter(listed.iter().map(|shard| shard.get_str("host").unwrap().to_owned()))
        };
        let expected = [format!("rs0/{}", first.address()), format!("rs1/{}", second.address())];
        eventually("the catalog has the new members", async || hosts(&db).await == expected).await;
        proxy.shutdown().await;
        let proxy = Proxy::start(settings_for("rs0", first.address())).await.unwrap();
        assert_eq!(all(&shards.db(&proxy, "app").await).await, [1, 101]);
        proxy.shutdown().await;

        let second = replace("rs1", &second, 2).await;
        let settings = impatient(&first);
        let proxy = Proxy::start(settings).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        says(&db, "status", 0, "rs1: no primary answers").await;
        second.kill();
        let correct = format!("add-shard rs1/{}", second.address());
        says(&db, &correct, 0, "Nothing answers").await;
        second.restart().await.unwrap();
        await_all(&db, &[1, 101]).await;
        let expected = format!("rs1/{}", second.address());
        eventually("the old host is forgotten", async || hosts(&db).await[1] == expected).await;
        says(&db, &correct, 0, "rs1 is a shard already").await;
        says(&db, &format!("add-shard {}", shards.sets[1].seed()), 1, "it is in service there").await;
        proxy.shutdown().await;

        // Only the operator can tell this from a copy.
        let (first, second) = tokio::join!(replace("rs0", &first, 2), replace("rs1", &second, 3));
        let settings = impatient(&first);
        assert_says(&refused_start(&settings).await, "members that were all replaced");
        assert_says(&refused_recovery(&Recovery::default(), &settings).await, "--shard");
        let recovery = Recovery { shards: vec![format!("rs1/{}", second.address())], ..Recovery::default() };
        recovery.run(&settings).await.unwrap();
        let proxy = Proxy::start(settings).await.unwrap();
        await_all(&shards.db(&proxy, "app").await, &[1, 101]).await;
    });
}

#[test]
fn a_running_proxy_finds_a_shard_at_its_corrected_address() {
    run(async {
        let (cluster, db) = start().await;
        let (member, files) = (&cluster.shards.sets[1].members()[0], Backup(TempDir::new().unwrap()));
        member.kill();
        copy_files(member.data_path(), files.0.path());
        let moved = files.restore_elsewhere("rs1").await;
        let seed = format!("rs1/{}", moved.address());
        says(&db, &format!("add-shard {seed}"), 0, &format!("The shard rs1 is now at {seed}")).await;
        await_all(&db, &[1, 101]).await;
    });
}

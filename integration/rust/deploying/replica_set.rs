//! Drivers whose URI has `replicaSet`.

use std::net::SocketAddr;
use std::time::Duration;

use bson::{Document, doc};
use shardgate::Proxy;
use shardgate::dev::free_address;

use super::{accounts, add, balances, through, transfer};
use crate::harness::{Cluster, Program, Socket, Traffic, Transaction, code, eventually, has_label, run};

async fn hello(member: SocketAddr) -> Document {
    Socket::connect(member).await.ok("admin", doc! { "hello": 1 }).await
}

async fn is_primary(member: SocketAddr) -> bool {
    hello(member).await.get_bool("isWritablePrimary").unwrap()
}

/// Runs statements as a driver does on a replica set, where it keeps no recovery token.
async fn begin(
    member: SocketAddr,
    database: &str,
    statements: impl IntoIterator<Item = Document>,
) -> Transaction {
    let (mut socket, mut transaction) = (Socket::connect(member).await, Transaction::new());
    for statement in statements {
        socket.ok(database, transaction.wrap(statement)).await;
    }
    transaction
}

async fn end(member: SocketAddr, transaction: &Transaction, name: &str) -> Document {
    Socket::connect(member).await.command("admin", transaction.ending(name)).await
}

#[test]
fn a_driver_follows_the_primary_through_a_crash_and_a_stop_and_learns_each_outcome() {
    run(async {
        let (cluster, ports) = (Cluster::start(&[1, 1]).await, [(); 3].map(|()| free_address().unwrap()));
        let start = async |port, name: &str| {
            let mut settings = cluster.shards.settings();
            (settings.replica_set_listen, settings.replica_set_name) = (Some(port), name.to_owned());
            Proxy::start(settings).await
        };
        let refusal = start(free_address().unwrap(), "rs1").await.err().unwrap();
        assert!(refusal.to_string().contains("a shard's name too"), "{refusal}");
        let (bank, raw, load) =
            tokio::join!(accounts(&cluster, "bank"), accounts(&cluster, "raw"), cluster.db("load"));
        let flags =
            [format!("--replica-set-listen={}", ports[0]), "--freeze-at=bank.c=commit participant".into()];
        let mut victim = Program::serve(&cluster.shards, &flags).await;
        let second = start(ports[1], "shardgate").await.unwrap();
        eventually("both are listed", async || hello(ports[0]).await.get_array("hosts").unwrap().len() == 2)
            .await;
        assert!(is_primary(ports[0]).await && !is_primary(ports[1]).await);
        assert_eq!(hello(second.address()).await.get_str("msg").unwrap(), "isdbgrid");

        // This one only reads on its first shard, so a stand-in has its only write.
        let read = doc! { "find": "c", "filter": { "k": 1 } };
        let committed = begin(ports[0], "raw", [read.clone(), add(101, 1)]).await;
        assert_eq!(code(&end(ports[0], &committed, "commitTransaction").await), None);
        assert_eq!(code(&end(ports[1], &committed, "commitTransaction").await), None);
        assert_eq!(code(&end(ports[1], &committed, "abortTransaction").await), Some(256));
        let given_up = begin(ports[0], "raw", [read, add(101, 100)]).await;
        assert_eq!(code(&end(ports[1], &given_up, "abortTransaction").await), None);
        assert_eq!(code(&end(ports[0], &given_up, "commitTransaction").await), Some(251));
        let unfinished = begin(ports[0], "raw", [add(1, 100), add(101, 100)]).await;

        // The URI names only one member, and the driver finds the others.
        let uri = format!("mongodb://{}/?replicaSet=shardgate", ports[1]);
        let (teller, mut traffic) =
            (through(&uri, &bank).await, Traffic::new(&load).await.resting(Duration::from_millis(5)));
        traffic.add_retrying_clients(&through(&uri, &load).await);
        traffic.progress().await;
        let crash = async move {
            victim.frozen().await;
            drop(victim);
        };
        tokio::join!(transfer(&teller), crash);
        assert_eq!(balances(&bank).await, [-1, 1]);
        traffic.progress().await;

        assert!(has_label(
            &end(ports[1], &unfinished, "commitTransaction").await,
            "TransientTransactionError"
        ));
        // Each write would wait for a lock that the dead proxy's transaction had kept.
        for key in [1, 101] {
            let mut write = add(key, 10);
            write.insert("maxTimeMS", 20_000);
            raw.ok(write).await;
        }
        assert_eq!(balances(&raw).await, [10, 11]);

        let _third = start(ports[2], "shardgate").await.unwrap();
        eventually("the third is listed", async || {
            hello(ports[1]).await.get_array("hosts").unwrap().len() == 3
        })
        .await;
        transfer(&teller).await;
        second.shutdown().await;
        transfer(&teller).await;
        assert!(is_primary(ports[2]).await);
        assert_eq!(balances(&bank).await, [-3, 3]);
        traffic.verify(&load).await;

        // A shard that has left may have been the one that decided a transaction.
        let removal = doc! { "what": "removeShard", "time": bson::DateTime::now() };
        cluster.shards.direct[0]
            .database("_shardgate")
            .collection("changelog")
            .insert_one(removal)
            .await
            .unwrap();
        eventually("no abort is reported", async || {
            let mut unknown = Transaction::new();
            unknown.wrap(doc! {});
            has_label(&end(ports[2], &unknown, "commitTransaction").await, "RetryableWriteError")
        })
        .await;
    });
}

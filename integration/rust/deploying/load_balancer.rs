//! Drivers with `loadBalanced=true`, and the PROXY protocol.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use bson::doc;
use shardgate::Proxy;
use shardgate::dev::{Process, free_address};
use tempfile::NamedTempFile;
use tokio::net::TcpStream;

use super::{accounts, add, balances, through, transfer};
use crate::harness::socket::{batch, body, message, session};
use crate::harness::{
    Cluster, Db, Socket, Traffic, Transaction, code, eventually, has_label, number, run, shared,
};

/// Starts haproxy with one round-robin port for each list of servers, and gives a URI for each.
async fn haproxy<const N: usize>(lists: [[String; 2]; N]) -> (Process, [String; N]) {
    let (file, ports) = (NamedTempFile::new().unwrap(), [(); N].map(|()| free_address().unwrap()));
    let mut config =
        "global\n maxconn 200\ndefaults\n mode tcp\n balance roundrobin\n option redispatch 1\n \
                      timeout connect 5s\n timeout client 10m\n timeout server 10m\n"
            .to_owned();
    for (port, [a, b]) in ports.iter().zip(lists) {
        config += &format!("listen on{}\n bind {port}\n server a {a}\n server b {b}\n", port.port());
    }
    std::fs::write(&file, config).unwrap();
    let args = ["-db", "-f", file.path().to_str().unwrap()];
    let mut process = Process::spawn(Path::new("haproxy"), args, Stdio::null(), Stdio::inherit()).unwrap();
    eventually("haproxy listens", async || {
        assert!(process.exit_status().unwrap().is_none(), "haproxy didn't start; put it on the PATH");
        TcpStream::connect(ports[N - 1]).await.is_ok()
    })
    .await;
    (process, ports.map(|port| format!("mongodb://{port}/?loadBalanced=true")))
}

async fn balanced_socket(db: &Db) -> Socket {
    let mut socket = db.socket().await;
    let hello = socket.ok("admin", doc! { "hello": 1, "loadBalanced": true }).await;
    hello.get_object_id("serviceId").unwrap();
    socket
}

async fn requests_of(proxy: SocketAddr) -> i64 {
    let status = Socket::connect(proxy).await.ok("admin", doc! { "serverStatus": 1 }).await;
    number(status.get_document("opcounters").unwrap(), "update")
}

#[test]
fn two_proxies_behind_haproxy_serve_scans_writes_and_transactions_through_a_move_and_a_stop() {
    run(async {
        let (cluster, ports) = (Cluster::start(&[1, 1]).await, [(); 2].map(|()| free_address().unwrap()));
        let start = async |port| {
            let mut settings = cluster.shards.settings();
            settings.proxy_protocol_listen = Some(port);
            settings.proxy_protocol_from = vec!["127.0.0.1".parse().unwrap()];
            Proxy::start(settings).await.unwrap()
        };
        let (bank, load, steady) =
            (accounts(&cluster, "bank").await, cluster.db("load").await, cluster.db("steady").await);
        load.ranged("c", "k", &[150]).await;
        let (a, b) = (start(ports[0]).await, start(ports[1]).await);
        let (_haproxy, [plain, with_headers]) = haproxy([
            [a.address().to_string(), b.address().to_string()],
            [format!("{} send-proxy", ports[0]), format!("{} send-proxy-v2", ports[1])],
        ])
        .await;

        let rest = Duration::from_millis(5);
        let (mut strict, mut retrying) =
            (Traffic::new(&load).await.resting(rest), Traffic::new(&steady).await.resting(rest));
        for uri in [&plain, &with_headers] {
            strict.add_strict_clients_at(&format!("{uri}&retryWrites=false"), &load).await;
            retrying.add_retrying_clients(&through(uri, &steady).await);
        }
        let (teller, is_done) = (through(&plain, &bank).await, AtomicBool::new(false));
        let transfers = async {
            let mut count = 0;
            while count == 0 || !is_done.load(SeqCst) {
                transfer(&teller).await;
                count += 1;
            }
            count
        };
        let story = async {
            strict.progress().await;
            load.move_key("c", doc! { "k": 200 }, 0).await;
            strict.verify(&load).await;
            assert!(requests_of(a.address()).await > 0 && requests_of(b.address()).await > 0);
            a.shutdown().await;
            retrying.verify(&steady).await;
            is_done.store(true, SeqCst);
        };
        let (count, ()) = tokio::join!(transfers, story);
        assert_eq!(balances(&bank).await, [-count, count]);
    });
}

#[test]
fn cursors_and_transactions_end_with_a_load_balanced_connection_and_with_no_other() {
    run(async {
        let db = accounts(shared().await, "lb_ending").await;
        db.insert("c", [2, 3, 102, 103].map(|k| doc! { "_id": k, "k": k, "n": 0 })).await;
        let (find, mut usual) = (doc! { "find": "c", "batchSize": 1 }, db.socket().await);
        assert!(!usual.ok("admin", doc! { "hello": 1 }).await.contains_key("serviceId"));
        let kept = batch(&usual.ok(&db.name, find.clone()).await).1;
        let cursors_before = db.open_cursors("c").await;
        drop(usual);

        let (mut socket, mut committed) = (balanced_socket(&db).await, Transaction::new());
        socket.ok(&db.name, committed.wrap(add(1, 1))).await;
        socket.ok("admin", committed.ending("commitTransaction")).await;
        let mut lost = Vec::new();
        // There are more cursors than the connection's list has room for at first.
        for _ in 0..6 {
            lost.push(batch(&socket.ok(&db.name, find.clone()).await).1);
        }
        let mut open = Transaction::new();
        for key in [1, 101] {
            socket.ok(&db.name, open.wrap(add(key, 100))).await;
        }
        drop(socket);

        // Each write waits for the transaction's lock, which the shard would keep for a minute.
        for key in [1, 101] {
            let mut write = add(key, 10);
            write.insert("maxTimeMS", 30_000);
            db.ok(write).await;
        }
        eventually("the shards' cursors are gone", async || db.open_cursors("c").await == cursors_before)
            .await;
        let more = |id: i64| doc! { "getMore": id, "collection": "c" };
        db.expect_codes(&db.name, lost.into_iter().map(|id| (43, more(id)))).await;
        db.ok(more(kept)).await;
        assert!(committed.outcome(&db).await && !open.outcome(&db).await);
        assert_eq!(balances(&db).await, [11, 0, 0, 10, 0, 0]);
    });
}

#[test]
fn a_stopping_proxy_turns_away_only_what_a_load_balanced_driver_sends_again() {
    run(async {
        let (cluster, name) = (shared().await, "lb_stopping");
        cluster.db(name).await.insert("c", [doc! { "k": 1, "n": 0 }]).await;
        let proxy = cluster.another_proxy().await;
        let db = cluster.shards.db(&proxy, name).await;
        let (mut socket, mut busy) = (balanced_socket(&db).await, db.socket().await);
        // A running request keeps the proxy from closing its connections.
        let mut holder = Transaction::new();
        let elsewhere = cluster.db(name).await;
        holder.ok(&elsewhere, add(1, 1)).await;
        let before = requests_of(proxy.address()).await;
        busy.send(&message(0, &[body(name, add(1, 1))])).await;
        eventually("the write waits", async || requests_of(proxy.address()).await > before).await;
        let stopping = tokio::spawn(proxy.shutdown());
        eventually("it is leaving", async || {
            code(&socket.command("admin", doc! { "hello": 1 }).await).is_some()
        })
        .await;

        let mut write = doc! { "insert": "c", "documents": [{ "k": 2, "n": 5 }] };
        socket.ok(name, write.clone()).await;
        assert!(has_label(
            &socket.command(name, Transaction::new().wrap(write.clone())).await,
            "TransientTransactionError"
        ));
        write.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
        assert!(has_label(&socket.command(name, write).await, "RetryableWriteError"));
        socket.send(&message(0, &[body(name, doc! { "find": "c" })])).await;
        assert!(socket.receive().await.is_none());
        holder.commit(&elsewhere).await;
        assert_eq!(code(&busy.receive().await.unwrap().document()), None);
        stopping.await.unwrap();
        assert_eq!(balances(&elsewhere).await, [2, 5]);
    });
}

#[test]
fn only_a_trusted_balancer_on_its_own_port_may_name_the_client() {
    run(async {
        let start = async |trusted: &str| {
            let (mut settings, port) = (shared().await.shards.settings(), free_address().unwrap());
            settings.proxy_protocol_listen = Some(port);
            settings.proxy_protocol_from = vec![trusted.parse().unwrap()];
            (Proxy::start(settings).await.unwrap(), port)
        };
        let ((trusting, open), (wary, closed)) = (start("127.0.0.0/8").await, start("192.0.2.1").await);
        let header = b"PROXY TCP4 192.0.2.7 192.0.2.8 4000 27017\r\n";
        let mut socket = Socket::connect(open).await;
        socket.send(header).await;
        assert_eq!(code(&socket.command("admin", doc! { "hello": 1 }).await), Some(354));
        socket.ok("admin", doc! { "hello": 1, "loadBalanced": true }).await;
        let seen = socket.ok("admin", doc! { "whatsmyuri": 1 }).await;
        assert_eq!(seen.get_str("you").unwrap(), "192.0.2.7:4000");
        drop(socket);

        let ping = message(0, &[body("admin", doc! { "ping": 1 })]);
        for (port, header) in [(closed, &header[..]), (trusting.address(), &header[..]), (open, &[][..])] {
            let mut socket = Socket::connect(port).await;
            socket.send(&[header, &ping[..]].concat()).await;
            assert!(socket.receive().await.is_none());
        }
        tokio::join!(trusting.shutdown(), wary.shutdown());
    });
}

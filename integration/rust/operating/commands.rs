//! The subcommands that talk to a running proxy.

use bson::doc;
use serde_json::Value;
use shardgate::Step;
use shardgate::dev::free_address;
use tokio::process::Command;

use crate::harness::{Db, code, eventually, run, shared};
use crate::moving::moves::{fixture, hundred};

/// The exit code, stdout and stderr.
async fn shardgate(args: &[&str], uri: String) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardgate"));
    let output = command.args(args).args(["--uri", &uri]).kill_on_drop(true).output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

pub async fn on(db: &Db, args: &[&str]) -> (i32, String, String) {
    shardgate(args, format!("mongodb://{}/", db.address)).await
}

/// The id of this collection's entry in `shardgate moves`, once it has that state.
async fn listed(db: &Db, state: &str) -> String {
    let mut id = None;
    eventually(&format!("a move is {state}"), async || {
        let listing: Value = serde_json::from_str(&on(db, &["moves", "--json"]).await.1).unwrap();
        let mut rows = listing["moves"].as_array().unwrap().iter();
        let row = rows.find(|row| row["ns"] == db.ns("c") && row["state"] == state);
        id = row.map(|row| row["id"].as_str().unwrap().to_owned());
        id.is_some()
    })
    .await;
    id.unwrap()
}

#[test]
fn check_shows_progress_names_the_cure_and_exits_with_its_verdict() {
    run(async {
        let db = fixture("command_check").await;
        db.insert("c", hundred()).await;
        let (status, out, progress) = on(&db, &["check", &db.name]).await;
        assert_eq!((status, &*out), (0, "Checked 100 documents in 1 sharded collection: all is sound.\n"));
        assert!(progress.contains("Checking command_check.c"), "{progress}");

        let stray = doc! { "_id": "one\ndb.dropDatabase()", "k": 5 };
        db.direct(1).collection("c").insert_one(stray).await.unwrap();
        let (status, out, _) = on(&db, &["check", &db.ns("c")]).await;
        assert!(status == 3 && out.contains("[misplaced]") && out.contains("check --repair"), "{out}");
        assert!(!out.contains("\ndb.dropDatabase"), "{out}");
        let found: Value = serde_json::from_str(&on(&db, &["check", &db.name, "--json"]).await.1).unwrap();
        assert_eq!(found["findings"][0]["shards"][0], "rs1");
        db.ok(doc! { "drop": "c" }).await;

        let (status, _, error) = on(&db, &["check", &db.ns("misspelt")]).await;
        assert!(status == 1 && error.contains("check its name"), "{error}");
    });
}

#[test]
fn a_uri_that_is_no_proxy_is_named() {
    run(async {
        let nobody = format!("mongodb://{}/?serverSelectionTimeoutMS=100", free_address().unwrap());
        let shard = shared().await.shards.sets[0].uri();
        for (uri, cause) in
            [(nobody, "no proxy answers"), (shard, "not a shardgate proxy"), ("x".into(), "--uri")]
        {
            for command in ["check", "moves"] {
                let (status, _, error) = shardgate(&[command], uri.clone()).await;
                assert!(status == 1 && error.contains(cause), "{error}");
            }
        }
    });
}

#[test]
fn moves_cancels_a_move_and_resumes_a_delete() {
    run(async {
        let db = fixture("command_moves").await;
        db.insert("c", hundred()).await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Copied);
        let command = doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" };
        let cancelling = async {
            stop.reached().await;
            let queued = db.admin_reply(doc! { "moveChunk": db.ns("c"), "find": { "k": -1 }, "to": "rs2" });
            let cancel = async {
                let id = listed(&db, "queued").await;
                assert!(on(&db, &["moves"]).await.1.contains(&id));
                on(&db, &["moves", "--cancel", &id]).await
            };
            let (reply, (status, out, _)) = tokio::join!(queued, cancel);
            assert!(
                status == 0 && out.starts_with("Cancelled") && code(&reply) == Some(11601),
                "{out}{reply}"
            );
            let before_delete = shared().await.proxy.stop_at(&db.ns("c"), Step::Committed);
            drop(stop);
            before_delete.reached().await;
            db.direct(0).collection("c").insert_one(doc! { "_id": "around", "k": 5 }).await.unwrap();
        };
        tokio::join!(db.admin(command), cancelling);

        let id = listed(&db, "blocked").await;
        assert!(on(&db, &["moves"]).await.1.contains("around the proxy"));
        assert_eq!(on(&db, &["moves", "--resume-delete", &id]).await.0, 0);
        eventually("the copy is gone", async || db.stored(0, "c").await.is_empty()).await;
    });
}

//! `shardgate-load run`, as a user runs it.

use std::fs;
use std::process::Output;
use std::time::Duration;

use bson::{Document, doc};
use mongodb::Client;
use serde_json::Value;
use shardgate::dev::ReplicaSet;
use shardgate::{Proxy, Settings};
use tempfile::TempDir;
use tokio::process::Command;
use tokio::time::timeout;

async fn run(args: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardgate-load"));
    command.args(["run", "--documents=300", "--connections=4", "--warm-up=0"]).args(args).kill_on_drop(true);
    timeout(Duration::from_secs(240), command.output()).await.unwrap().unwrap()
}

#[track_caller]
fn assert_fails(output: &Output, expected: &str) {
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(expected),
        "{output:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_operation_is_checked_through_a_new_shard_and_a_move() {
    let sets =
        futures_util::future::try_join_all(["rs0", "rs1", "plain"].map(|name| ReplicaSet::start(name, 1)))
            .await
            .unwrap();
    let mut settings = Settings::new(sets[0].uri());
    settings.listen.set_port(0);
    let (proxy, folder) = (Proxy::start(settings).await.unwrap(), TempDir::new().unwrap());
    let [workload, json, html] = ["all.toml", "out.json", "out.html"]
        .map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    let operations = [
        "kind = 'read'",
        "kind = 'update'\nby = ['a']",
        "kind = 'read-update'",
        "kind = 'insert'\nbatch = 3",
        "kind = 'scan'\nlimit = 9",
        "kind = 'top'\nby = ['a']\nsort = 't'\nlimit = 5",
        "kind = 'group'\nby = ['a']",
    ];
    let fields =
        "keys = 'latest'\nfields.a = { kind = 'uniform', values = 9 }\nfields.t = { kind = 'rising' }\n";
    fs::write(
        &workload,
        operations.iter().fold(fields.to_owned(), |all, own| format!("{all}[[operations]]\n{own}\n")),
    )
    .unwrap();

    let add = format!("--event=0s add-shard {}", sets[1].seed());
    assert!(run(&["ycsb-c", "--uri", &proxy.uri(), "--seconds=1", &add]).await.status.success());
    let (ours, plain) = (format!("<b>ours={}", proxy.uri()), format!("plain={}", sets[2].uri()));
    let flags =
        ["--key=_id:hashed", "--key=a:1,t:1", "--seconds=2", "--rate=100", "--event=0.5s move", "--verify"];
    let output =
        run(&[&[&workload, "--uri", &ours, "--uri", &plain, "--json", &json, "--html", &html], &flags[..]]
            .concat())
        .await;
    assert!(output.status.success(), "{output:?}");

    let report: Value = serde_json::from_str(&fs::read_to_string(json).unwrap()).unwrap();
    let trials = report["trials"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(trials.iter().map(|trial| &trial["label"])),
        ["<b>ours by _id:hashed", "<b>ours by a:1,t:1", "plain"]
    );
    for (trial, events) in trials.iter().zip([1, 1, 0]) {
        let worst = trial["seconds"].as_array().unwrap().iter().filter_map(|own| own["max_ms"].as_f64());
        assert_eq!(worst.reduce(f64::max), trial["total"]["max_ms"].as_f64(), "{trial}");
        assert_eq!(
            trial["total"]["succeeded"].as_u64().unwrap() + trial["unsent"].as_u64().unwrap(),
            200,
            "{trial}"
        );
        assert!(
            trial["verified_writes"].as_u64() >= Some(300)
                && trial["events"].as_array().unwrap().len() == events,
            "{trial}"
        );
    }
    let page = fs::read_to_string(html).unwrap();
    assert!(page.contains("&lt;b&gt;ours") && !page.contains("<b>") && page.matches("<svg").count() == 7);
}

#[tokio::test(flavor = "multi_thread")]
async fn other_data_is_left_alone_and_a_wrong_reply_fails_the_run() {
    let set = ReplicaSet::start("plain", 1).await.unwrap();
    let (uri, client) = (set.uri(), Client::with_uri_str(set.uri()).await.unwrap());
    let theirs = client.database("shop").collection::<Document>("documents");
    theirs.insert_one(doc! {}).await.unwrap();
    assert_fails(&run(&["ycsb-a", "--uri", &uri, "--database=shop"]).await, "holds other data");
    assert_eq!(theirs.count_documents(doc! {}).await.unwrap(), 1);
    assert_fails(&run(&["ycsb-a", "--uri", &uri, "--key=tenant:1"]).await, "names \"tenant\"");
    assert_fails(&run(&["ycsb-a", "--uri", &uri, "--event=1s move"]).await, "needs a router");

    let ours = client.database("own").collection::<Document>("documents");
    let tamper = async {
        while ours.update_many(doc! {}, doc! { "$set": { "text": "" } }).await.unwrap().modified_count == 0 {}
    };
    let flags = ["ycsb-c", "--uri", &uri, "--database=own", "--seconds=200"];
    assert_fails(&tokio::join!(run(&flags), tamper).0, "a reply was wrong: nobody wrote");
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_terminal_shows_the_progress_and_the_programs_own_cpu() {
    let set = ReplicaSet::start("plain", 1).await.unwrap();
    let line = r#"exec "$LOAD" run ycsb-c --uri "$URI" --documents=300 --warm-up=0 --seconds=3"#;
    // The line is drawn only on a terminal, which `script` supplies.
    let mut command = Command::new("script");
    command.args(["--quiet", "--return", "--command", line, "/dev/null"]).stdin(std::process::Stdio::null());
    command.envs([("LOAD", env!("CARGO_BIN_EXE_shardgate-load")), ("URI", &set.uri())]);
    command.envs([("SHELL", "/bin/sh"), ("TERM", "xterm")]).kill_on_drop(true);
    let output = timeout(Duration::from_secs(240), command.output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{output:?}");

    let screen = String::from_utf8(output.stdout).unwrap();
    assert!(screen.contains(" 1/3 ") && screen.contains("/s, p99 "), "{screen}");
    let (_, rest) = screen.split_once("This program used ").expect(&screen);
    let words = Vec::from_iter(rest.split(' '));
    let [used, cores] = [words[0], words[2]].map(|word| word.parse::<f64>().unwrap());
    assert!(used > 0.0 && used < cores + 0.1, "{screen}");
}

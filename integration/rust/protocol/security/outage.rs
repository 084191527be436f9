//! With the oldest shard down, copies of its users are good for a report, and for nothing else.

use bson::doc;
use serde_json::Value;

use super::{PASSWORD, Secured, Sets, admin, log_in, outcome, role};
use crate::harness::{eventually, rows, run};
use crate::operating::operator::output;

#[test]
fn status_and_the_doctor_log_in_while_the_oldest_shard_is_down() {
    run(async {
        let cluster = Secured::start(Sets::start(&[1, 1]).await).await;
        cluster.user("monitor", &[role("clusterMonitor", "admin")]).await;
        cluster.user("reader", &[role("read", "app")]).await;
        admin(&cluster.root, doc! { "addShard": cluster.sets.sets[1].seed() }).await;
        let local = doc! { "createUser": "local", "pwd": PASSWORD, "roles": ["root"] };
        admin(&log_in(&cluster.sets.uri(1), "root").await, local).await;
        let await_down = async |shard: usize| {
            cluster.sets.sets[shard].members()[0].kill();
            let words = format!("The shard rs{shard} serves nothing");
            eventually(&words, async || {
                let reply = cluster.root.database("admin").run_command(doc! { "diagnoseCluster": 1 }).await;
                reply.is_ok_and(|reply| reply.to_string().contains(&words))
            })
            .await;
        };
        eventually("the new shard is up", async || {
            rows(&admin(&cluster.root, doc! { "clusterStatus": 1 }).await, "shards")[1]
                .get_bool("up")
                .unwrap()
        })
        .await;
        await_down(0).await;

        let ask = async |login: &str, line: &str| {
            output(&cluster.uri().replace("://", &format!("://{login}@")), line).await
        };
        let (status, doctor) =
            tokio::join!(ask("monitor:pencil", "status --json"), ask("monitor:pencil", "doctor"));
        let shown: Value = serde_json::from_str(&status.1).expect(&status.2);
        assert!(shown["catalogProblem"].is_string() && shown["shards"][1]["name"] == "rs1", "{status:?}");
        assert!(doctor.0 == 3 && doctor.1.contains("catalog-down"), "{doctor:?}");
        for (login, words) in [
            ("monitor:wrong", "refuses the login"),
            ("local:pencil", "refuses the login"),
            ("reader:pencil", "listShards"),
        ] {
            let (code, shown, complaint) = ask(login, "status").await;
            assert!(code == 1 && shown.is_empty() && complaint.contains(words), "{login}: {complaint}");
        }

        let uri = format!("{}&appName={}&maxPoolSize=1", cluster.uri(), shardgate::REPORT_APP_NAME);
        let root = log_in(&uri, "root").await.database("admin");
        for (command, code) in [("listDatabases", 13), ("diagnoseCluster", 0), ("diagnoseCluster", 13)] {
            assert_eq!(outcome(&root, doc! { command: 1 }).await, code, "{command}");
        }

        await_down(1).await;
        let complaint = ask("monitor:pencil", "doctor").await.2;
        assert!(complaint.contains("bring back a majority of the members of rs0"), "{complaint}");
    });
}

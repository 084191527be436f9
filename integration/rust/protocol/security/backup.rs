//! A backup and a restore need the roles that the manual names.

use bson::{DateTime, Document, doc};
use indicatif::ProgressBar;
use shardgate::{Backup, Restore};

use super::{Secured, Sets, admin, log_in, role, spread};
use crate::harness::run;

#[test]
fn a_secured_cluster_gets_its_data_and_its_users_back() {
    run(async {
        let cluster = Secured::start(Sets::start(&[1, 1]).await).await;
        let (root, folder) = (&cluster.root, tempfile::tempdir().unwrap());
        admin(root, doc! { "addShard": cluster.sets.sets[1].seed() }).await;
        spread(root, "app").await;
        let app = root.database("app");
        app.run_command(doc! { "create": "series", "timeseries": { "timeField": "at" } }).await.unwrap();
        app.collection("series").insert_one(doc! { "at": DateTime::now() }).await.unwrap();
        let user = async |name, roles: &[&str]| {
            cluster.user(name, &Vec::from_iter(roles.iter().map(|own| role(own, "admin")))).await
        };
        let reader = user("reader", &["readAnyDatabase"]).await;
        let saver = user("saver", &["backup", "readAnyDatabase"]).await;
        let loader = user("loader", &["restore", "readWriteAnyDatabase", "clusterManager"]).await;
        let backup =
            |client| Backup { client, to: folder.path().to_owned(), progress: ProgressBar::hidden() };
        let refusal = format!("{:#}", backup(reader).run().await.err().unwrap());
        assert!(refusal.contains("not authorized"), "{refusal}");
        assert_eq!(backup(saver).run().await.unwrap().documents, 5);

        app.drop().await.unwrap();
        admin(root, doc! { "dropUser": "reader" }).await;
        admin(root, doc! { "updateUser": "saver", "pwd": "changed", "roles": [] }).await;
        let (from, progress) = (folder.path().to_owned(), ProgressBar::hidden());
        Restore { client: loader, from, only: None, overwrite: false, dry_run: false, progress }
            .run()
            .await
            .unwrap();
        let reader = log_in(&cluster.uri(), "reader").await.database("app");
        for (name, count) in [("c", 4), ("series", 1)] {
            assert_eq!(reader.collection::<Document>(name).count_documents(doc! {}).await.unwrap(), count);
        }
        let saver = admin(root, doc! { "usersInfo": "saver" }).await;
        assert!(!saver.to_string().contains("backup"), "{saver}");
    });
}

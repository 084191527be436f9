//! Saved documents are the users' data, and are guarded as such.

use bson::{Document, doc};

use super::{admin, log_in, outcome, role, secured, spread};
use crate::harness::{rows, run};

#[test]
fn only_those_who_may_read_and_write_a_collection_see_and_repair_its_saved_documents() {
    run(async {
        let cluster = secured().await;
        spread(&cluster.root, "repaired").await;
        let direct = log_in(&cluster.sets.uri(0), "root").await;
        let hidden = [doc! { "_id": 5, "k": 5 }, doc! { "_id": 1, "k": 1, "secret": "other" }];
        direct.database("repaired").collection("c").insert_many(hidden).await.unwrap();
        let manager = cluster.user("repair_manager", &[role("clusterManager", "admin")]).await;
        let reader = cluster.user("repair_reader", &[role("read", "repaired")]).await;
        for (client, command, expected) in [
            (&manager, doc! { "repairCluster": "repaired" }, 13),
            (&manager, doc! { "listSavedDocuments": "repaired.c" }, 13),
            (&manager, doc! { "discardSavedDocuments": "repaired.c", "ids": [] }, 13),
            (&reader, doc! { "listSavedDocuments": "repaired.c" }, 0),
            (&reader, doc! { "listSavedDocuments": 1 }, 13),
            (&reader, doc! { "repairCluster": "repaired" }, 13),
            (&reader, doc! { "setAllowDirectClients": "repaired.c", "allowDirectClients": true }, 13),
        ] {
            assert_eq!(outcome(&client.database("admin"), command.clone()).await, expected, "{command}");
        }

        let mut command = doc! { "repairCluster": "repaired" };
        while let Some(resume) = admin(&cluster.root, command.clone()).await.get("resume") {
            command.insert("resume", resume);
        }
        let placed = reader.database("repaired").collection::<Document>("c").find_one(doc! { "k": 5 }).await;
        assert!(placed.unwrap().is_some());
        assert_eq!(rows(&admin(&reader, doc! { "listSavedDocuments": "repaired" }).await, "saved").len(), 1);
    });
}

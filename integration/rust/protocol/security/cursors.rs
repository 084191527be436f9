//! A user's cursor during a move.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::Client;

use super::{admin, role, secured, spread};
use crate::harness::{eventually, rows, run, sorted_ids};

#[test]
fn a_cursor_is_read_ahead_as_its_user_who_is_named_only_to_those_with_inprog() {
    run(async {
        let cluster = secured().await;
        let root = &cluster.root;
        spread(root, "idle").await;
        let more = (2..300)
            .map(|id| doc! { "_id": id, "k": id })
            .chain((-300..-2).map(|id| doc! { "_id": id, "k": id }));
        root.database("idle").collection("c").insert_many(more).await.unwrap();
        let privilege = doc! { "resource": { "cluster": true }, "actions": ["listShards"] };
        admin(root, doc! { "createRole": "lister", "privileges": [privilege], "roles": [] }).await;
        let lister = cluster.user("idle_lister", &[role("lister", "admin")]).await;
        let reader = cluster.user("idle_reader", &[role("read", "idle")]).await;
        let listed = root.database("config").collection::<Document>("collections");
        let unsettled = doc! { "_id": "idle.c", "unsettled": true };
        eventually("it settles", async || listed.find_one(unsettled.clone()).await.unwrap().is_none()).await;
        admin(root, doc! { "flushRouterConfig": 1 }).await;

        let collection = reader.database("idle").collection::<Document>("c");
        let cursor = collection.find(doc! {}).projection(doc! { "_id": 1 }).batch_size(2).await.unwrap();
        admin(root, doc! { "moveChunk": "idle.c", "find": { "k": -1 }, "to": "rs1" }).await;
        let holder = async |client: &Client| {
            let mut found = None;
            eventually("the delete names the cursor", async || {
                let moves = rows(&admin(client, doc! { "listMoves": 1 }).await, "moves");
                let own = moves.iter().filter(|row| row.get_str("ns").unwrap() == "idle.c");
                found = own
                    .flat_map(|row| rows(row, "heldUpBy"))
                    .find(|own| own.get_str("kind").unwrap() == "cursor");
                found.is_some()
            })
            .await;
            found.unwrap()
        };
        let (shown, hidden) = (holder(root).await, holder(&lister).await);
        assert_eq!(shown.get_str("user").unwrap(), "idle_reader@admin");
        for field in ["id", "client", "user"] {
            assert!(shown.contains_key(field) && !hidden.contains_key(field), "{field}: {shown} {hidden}");
        }
        assert!(!hidden.to_string().contains(shown.get_str("id").unwrap()), "{hidden}");
        assert_eq!(sorted_ids(&cursor.try_collect::<Vec<_>>().await.unwrap()), Vec::from_iter(-300..300));
    });
}

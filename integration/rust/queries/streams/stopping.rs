//! A stream's proxy stops while the stream waits for an event.

use bson::doc;

use super::{Stream, fixture};
use crate::harness::{code, eventually, has_label, number, run, shared};

#[test]
fn a_waiting_stream_is_told_to_resume_when_its_proxy_stops() {
    run(async {
        let db = fixture("stream_stopping").await;
        let proxy = shared().await.another_proxy().await;
        let leaving = shared().await.shards.db(&proxy, &db.name).await;
        let stream = Stream::of(&leaving, doc! {}).await;
        let waiting =
            leaving.start_here(doc! { "getMore": stream.id, "collection": "c", "maxTimeMS": 600_000 });
        eventually("the getMore has arrived", async || {
            let status = leaving.admin(doc! { "serverStatus": 1 }).await;
            number(status.get_document("opcounters").unwrap(), "getmore") > 0
        })
        .await;
        proxy.shutdown().await;
        let reply = waiting.await.unwrap();
        assert!(code(&reply) == Some(91) && has_label(&reply, "ResumableChangeStreamError"), "{reply}");
        assert_eq!(number(reply.get_document("topologyVersion").unwrap(), "counter"), 1);

        db.insert("c", [doc! { "_id": 1, "k": 1 }]).await;
        assert_eq!(
            Stream::of(&db, doc! { "resumeAfter": stream.token }).await.summary(1).await,
            ["insert 1"]
        );
    });
}

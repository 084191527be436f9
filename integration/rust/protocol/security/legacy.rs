//! Older drivers ask for the version and log in before they switch from OP_QUERY to OP_MSG.

use bson::{Binary, doc};
use shardgate::Proxy;

use super::{admin, secured};
use crate::harness::socket::legacy;
use crate::harness::{Socket, code, run};

#[test]
fn the_version_and_a_login_are_answered_in_op_query() {
    run(async {
        let cluster = secured().await;
        let mut settings = cluster.sets.settings();
        settings.tls_certificate_key_file = None;
        let proxy = Proxy::start(settings).await.unwrap();
        let mut socket = Socket::connect(proxy.address()).await;
        let mut ask = async |command| socket.exchange(&legacy(command)).await.document();

        let full = admin(&cluster.root, doc! { "buildInfo": 1 }).await;
        for name in ["buildInfo", "buildinfo"] {
            let info = ask(doc! { name: 1 }).await;
            for field in ["version", "versionArray", "ok"] {
                assert_eq!(info.get(field), full.get(field), "{info}");
            }
        }
        let payload = |text: &str| Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: text.into() };
        let start =
            doc! { "saslStart": 1, "mechanism": "SCRAM-SHA-1", "payload": payload("n,,n=root,r=abc") };
        assert!(ask(start).await.get_binary_generic("payload").unwrap().starts_with(b"r=abc"));
        let no_proof = doc! { "saslContinue": 1, "conversationId": 1, "payload": payload("") };
        assert_eq!(code(&ask(no_proof).await), Some(18));
        assert_eq!(code(&ask(doc! { "listDatabases": 1 }).await), Some(352));
        proxy.shutdown().await;
    });
}

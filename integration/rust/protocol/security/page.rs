//! Where clients must log in, so must the status page's viewers.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bson::doc;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use shardgate::Proxy;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{PASSWORD, admin, log_in, outcome, role, secured, spread};
use crate::harness::{http_get, run};

#[test]
fn the_page_the_doctor_and_the_advisor_need_their_rights() {
    run(async {
        let cluster = secured().await;
        let mut settings = cluster.sets.settings();
        (settings.http, settings.drain_ms) = (Some(([127, 0, 0, 1], 0).into()), 0);
        let proxy = Proxy::start(settings).await.unwrap();
        spread(&cluster.root, "paged").await;
        let monitor = cluster.user("page_monitor", &[role("clusterMonitor", "admin")]).await;
        let reader = cluster.user("page_reader", &[role("read", "paged")]).await;
        let far = [doc! { "clientSource": ["10.0.0.0/8"] }];
        admin(&cluster.root, doc! { "createUser": "page_far", "pwd": PASSWORD, "roles": ["root"], "authenticationRestrictions": far.to_vec() }).await;
        let elsewhere = doc! { "createUser": "zoë", "pwd": PASSWORD, "roles": [role("clusterMonitor", "admin")], "mechanisms": ["SCRAM-SHA-1"] };
        cluster.root.database("paged").run_command(elsewhere).await.unwrap();

        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(cluster.sets.pki.authority()).unwrap()).unwrap();
        let config =
            ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let (tls, url) = (TlsConnector::from(Arc::new(config)), proxy.page_url().unwrap());
        let get = async |path, login: &str| {
            let stream = TcpStream::connect(url.strip_prefix("https://").unwrap().trim_end_matches('/'))
                .await
                .unwrap();
            let header = if login.is_empty() {
                String::new()
            } else {
                format!("Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login))
            };
            http_get(tls.connect("127.0.0.1".try_into().unwrap(), stream).await.unwrap(), path, &header).await
        };
        for (login, expected) in [
            ("", 401),
            (":", 401),
            ("nobody:pencil", 401),
            ("page_monitor:wrong", 401),
            ("page_monitor:", 401),
            ("page_far:pencil", 401),
            ("zoë:pencil", 401),
            ("page_reader:pencil", 403),
            ("page_monitor:pencil", 200),
            ("zoë@paged:pencil", 200),
        ] {
            let (status, page) = get("/", login).await;
            assert_eq!((status, page.contains("paged.c")), (expected, expected == 200), "{login}: {page}");
        }

        let plain = |client: mongodb::Client, name| client.database("paged").collection(name);
        let uri = cluster.sets.uri_of(&proxy);
        let tokens = (0..100).map(|at| doc! { "_id": format!("token-{at}") });
        plain(log_in(&uri, "root").await, "sessions").insert_many(tokens).await.unwrap();
        plain(log_in(&uri, "page_reader").await, "refused").insert_many([doc! {}]).await.unwrap_err();
        for (login, may_read) in [("root:pencil", true), ("page_monitor:pencil", false)] {
            let page = get("/?ns=paged.sessions", login).await.1;
            assert_eq!((page.contains("token-"), page.contains("% of the _ids")), (may_read, !may_read));
            assert!(!page.contains("paged.refused"));
        }

        let (status, metrics) = get("/metrics", "").await;
        assert!(status == 200 && !metrics.contains("paged"));

        for (client, expected) in [(&cluster.root, [0, 0]), (&monitor, [0, 13]), (&reader, [13, 13])] {
            let outcome = async |command| outcome(&client.database("admin"), command).await;
            assert_eq!(
                [
                    outcome(doc! { "diagnoseCluster": 1 }).await,
                    outcome(doc! { "adviseShardKey": "paged.c" }).await
                ],
                expected
            );
        }
        proxy.shutdown().await;
    });
}

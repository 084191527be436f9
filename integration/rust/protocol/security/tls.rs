//! Certificates: whom each side accepts, and new files without a restart.

use std::fs;
use std::path::Path;

use bson::doc;
use mongodb::event::sdam::SdamEvent;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use shardgate::Proxy;

use super::{admin, log_in, secured};
use crate::harness::{Pki, run};

async fn is_served(proxy: &Proxy, authority: Option<&Path>, own: Option<&Path>) -> bool {
    let option = |name: &str, path: Option<&Path>| {
        path.map(|path| format!("&{name}={}", path.display())).unwrap_or_default()
    };
    let options = option("tlsCAFile", authority) + &option("tlsCertificateKeyFile", own);
    let mut options =
        mongodb::options::ClientOptions::parse(format!("mongodb://{}/?appName=t{options}", proxy.address()))
            .await
            .unwrap();
    // The first heartbeat tells, where a command would wait for its time-out.
    let (sender, mut verdicts) = tokio::sync::mpsc::unbounded_channel();
    options.sdam_event_handler = Some(mongodb::event::EventHandler::callback(move |event| match event {
        SdamEvent::ServerHeartbeatSucceeded(_) => drop(sender.send(true)),
        SdamEvent::ServerHeartbeatFailed(_) => drop(sender.send(false)),
        _ => {}
    }));
    let _client = mongodb::Client::with_options(options).unwrap();
    verdicts.recv().await.unwrap()
}

#[test]
fn clients_are_checked_by_the_files_of_the_last_reload() {
    run(async {
        let (cluster, old, new) = (secured().await, Pki::new(), Pki::new());
        let (mut settings, own, trusted) =
            (cluster.sets.settings(), old.issue("127.0.0.1"), old.authority().with_extension("copy"));
        fs::copy(old.authority(), &trusted).unwrap();
        (settings.tls_certificate_key_file, settings.tls_ca_file) =
            (Some(own.clone()), Some(trusted.clone()));
        let proxy = Proxy::start(settings).await.unwrap();
        let [old, new] = [&old, &new].map(|pki| (pki.authority(), pki.issue("client"), pki));
        assert!(is_served(&proxy, Some(&old.0), Some(&old.1)).await);
        assert!(!is_served(&proxy, Some(&old.0), Some(&new.1)).await);
        assert!(!is_served(&proxy, Some(&old.0), None).await);
        assert!(!is_served(&proxy, None, None).await);
        let uri = format!(
            "{}&tlsCAFile={}&tlsCertificateKeyFile={}",
            proxy.uri(),
            old.0.display(),
            old.1.display()
        );
        let early = log_in(&uri, "root").await;
        admin(&early, doc! { "listShards": 1 }).await;

        fs::copy(&new.0, &own).unwrap();
        assert!(format!("{:#}", proxy.reload_tls().await.unwrap_err()).contains("holds no private key"));
        assert!(is_served(&proxy, Some(&old.0), Some(&old.1)).await);
        fs::write(&own, fs::read_to_string(new.2.issue("127.0.0.1")).unwrap().replace('\n', "\r\n")).unwrap();
        fs::copy(&new.0, &trusted).unwrap();
        proxy.reload_tls().await.unwrap();
        assert!(is_served(&proxy, Some(&new.0), Some(&new.1)).await);
        assert!(!is_served(&proxy, Some(&old.0), Some(&old.1)).await);
        admin(&early, doc! { "enableSharding": "reloaded" }).await;
        proxy.shutdown().await;
    });
}

#[test]
fn a_replica_set_is_checked_by_its_authority_and_its_name() {
    run(async {
        let (cluster, other) = (secured().await, Pki::new());
        let (right, wrong) = (cluster.sets.pki.authority(), other.authority());
        let (right, wrong) = (right.to_str().unwrap(), wrong.to_str().unwrap());
        for (from, to, expected) in [
            (right, wrong, "UnknownIssuer"),
            ("@127.0.0.1", "@localhost", "not valid for name"),
            (right, "/no/such/file", "can't read /no/such/file"),
            ("?replicaSet", "?tlsInsecure=true&replicaSet", "certificates are always checked"),
            (&format!("&{}", cluster.sets.tls_options()), "", "has tls=true"),
        ] {
            let mut settings = cluster.sets.settings();
            (settings.backend, settings.failover_wait_ms) = (settings.backend.replace(from, to), 200);
            let error = format!("{:#}", Proxy::start(settings).await.err().unwrap());
            assert!(error.contains(expected), "{error}");
        }

        let (mut settings, copy) = (cluster.sets.settings(), other.authority().with_extension("copy"));
        fs::copy(right, &copy).unwrap();
        settings.backend = settings.backend.replace(right, copy.to_str().unwrap());
        let proxy = Proxy::start(settings).await.unwrap();
        fs::copy(wrong, &copy).unwrap();
        assert!(proxy.reload_tls().await.unwrap_err().to_string().contains("the new files don't work"));
        admin(&log_in(&cluster.sets.uri_of(&proxy), "root").await, doc! { "listDatabases": 1 }).await;
        proxy.shutdown().await;
    });
}

#[test]
fn an_authoritys_own_certificate_is_named_as_the_cause_and_the_cure_works() {
    run(async {
        let (cluster, folder) = (secured().await, tempfile::tempdir().unwrap());
        let file = folder.path().join("self-signed.pem");
        for (is_ca, expected) in [
            (IsCa::Ca(BasicConstraints::Unconstrained), "CA:FALSE"),
            (IsCa::ExplicitNoCa, "refuses the login"),
        ] {
            let (mut params, key) =
                (CertificateParams::new(["127.0.0.1".to_owned()]).unwrap(), KeyPair::generate().unwrap());
            params.is_ca = is_ca;
            fs::write(&file, params.self_signed(&key).unwrap().pem() + &key.serialize_pem()).unwrap();
            let mut settings = cluster.sets.settings();
            settings.tls_certificate_key_file = Some(file.clone());
            let proxy = Proxy::start(settings).await.unwrap();
            let uri = format!("mongodb://a:b@{}/?tlsCAFile={}", proxy.address(), file.display());
            let mut status = tokio::process::Command::new(env!("CARGO_BIN_EXE_shardgate"));
            let said =
                String::from_utf8(status.args(["status", "--uri", &uri]).output().await.unwrap().stderr)
                    .unwrap();
            assert!(said.contains(expected), "{said}");
            proxy.shutdown().await;
        }
    });
}

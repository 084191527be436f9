//! Shards whose accounts and certificates differ from the first one's.

use std::fs;

use bson::doc;
use shardgate::{Proxy, SetAccess};

use super::{PROXY_PASSWORD, Sets, admin, documented_role, log_in, log_in_with, outcome, role, spread};
use crate::harness::run;

const OWN_PASSWORD: &str = "s3cret-of-one-shard";

#[test]
fn each_shard_has_its_own_account_and_authority_and_no_copy_of_users_locks_the_proxy_out() {
    run(async {
        let (first, others) = tokio::join!(Sets::start(&[1]), Sets::start_from(1, &[1, 1]));
        // On rs1 only the password differs. On rs2 the user and its role do too.
        let (rs1, rs2) = (log_in(&others.uri(0), "root").await, log_in(&others.uri(1), "root").await);
        admin(&rs1, doc! { "updateUser": "shardgate", "pwd": OWN_PASSWORD }).await;
        let mut own_role = documented_role();
        *own_role.get_mut("createRole").unwrap() = "europe".into();
        admin(&rs2, own_role).await;
        admin(&rs2, doc! { "createUser": "eu", "pwd": OWN_PASSWORD, "roles": ["europe"] }).await;

        let (mut settings, password) = (first.settings(), others.certificate.with_file_name("password"));
        fs::write(&password, OWN_PASSWORD).unwrap();
        for (set, user) in [("rs1", None), ("rs2", Some("eu".to_owned()))] {
            let mut access = SetAccess::default();
            (access.user, access.password_file) = (user, Some(password.clone()));
            access.tls_ca_file = Some(others.pki.authority());
            access.tls_certificate_key_file = Some(others.certificate.clone());
            settings.replica_sets.insert(set.to_owned(), access);
        }
        let proxy = Proxy::start(settings).await.unwrap();
        let root = log_in(&first.uri_of(&proxy), "root").await;
        for set in &others.sets {
            admin(&root, doc! { "addShard": set.seed() }).await;
        }
        admin(&root, doc! { "enableSharding": "apart", "primaryShard": "rs2" }).await;
        spread(&root, "apart").await;

        admin(&root, doc! { "createUser": "eu", "pwd": "a client's", "roles": [] }).await;
        admin(&root, doc! { "dropUser": "eu" }).await;
        let emptying = doc! { "createRole": "europe", "privileges": [], "roles": [] };
        assert_eq!(outcome(&root.database("admin"), emptying).await, 20);
        admin(&root, doc! { "createUser": "ann", "pwd": super::PASSWORD, "roles": [role("read", "apart")] })
            .await;
        let ann = log_in(&first.uri_of(&proxy), "ann").await;
        assert_eq!(
            ann.database("apart").collection::<bson::Document>("c").count_documents(doc! {}).await.unwrap(),
            4
        );

        for (set, user, password, code) in [
            (0, "shardgate", OWN_PASSWORD, 0),
            (0, "shardgate", PROXY_PASSWORD, 18),
            (1, "eu", OWN_PASSWORD, 0),
        ] {
            let direct = log_in_with(&others.uri(set), user, password, None).await;
            assert_eq!(outcome(&direct.database("admin"), doc! { "serverStatus": 1 }).await, code, "{user}");
        }
    });
}

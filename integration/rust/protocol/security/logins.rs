//! Logins, and how changes of users and roles spread.

use bson::{Binary, Document, doc};
use futures_util::TryStreamExt;
use mongodb::options::AuthMechanism;
use shardgate::Proxy;
use shardgate::dev::ReplicaSet;

use super::{PASSWORD, PROXY_PASSWORD, admin, log_in, log_in_with, outcome, role, secured, spread};
use crate::harness::{connect, eventually, ids, number, run};

fn binary(text: &str) -> Binary {
    Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: text.into() }
}

fn on_second_shard() -> Document {
    doc! { "find": "c", "filter": { "k": 1 } }
}

#[test]
fn both_mechanisms_take_a_name_and_password_beyond_ascii_to_every_shard() {
    run(async {
        let cluster = secured().await;
        spread(&cluster.root, "logins").await;
        // SASLprep turns the numeral into "IX", and drops the soft hyphen.
        let (name, password) = ("zoë", "pä\u{ad}ss \u{2168} 密码");
        admin(&cluster.root, doc! { "createUser": name, "pwd": password, "roles": [role("read", "logins")] })
            .await;
        let (old, new) = (Some(AuthMechanism::ScramSha1), Some(AuthMechanism::ScramSha256));
        for (name, password, mechanism, expected) in [
            (name, password, &old, 0),
            (name, password, &new, 0),
            (name, "päss IX 密码", &None, 0),
            (name, "päss IX 密码", &old, 18),
            (name, "wrong", &new, 18),
            ("nobody", password, &None, 18),
        ] {
            let client = log_in_with(&cluster.uri(), name, password, mechanism.clone()).await;
            let found = outcome(&client.database("logins"), doc! { "find": "c" }).await;
            assert_eq!(found, expected, "{name} {password} {mechanism:?}");
        }
    });
}

#[test]
fn a_stranger_gets_the_handshake_and_other_mechanisms_are_refused_by_name() {
    run(async {
        let stranger = connect(&secured().await.uri()).await;
        let start = doc! { "saslStart": 1, "mechanism": "SCRAM-SHA-256", "payload": binary("n,,n=root,r=abc"), "db": "admin" };
        let hello = admin(
            &stranger,
            doc! { "hello": 1, "saslSupportedMechs": "admin.root", "speculativeAuthenticate": start },
        )
        .await;
        assert_eq!(hello.get("saslSupportedMechs"), Some(&vec!["SCRAM-SHA-1", "SCRAM-SHA-256"].into()));
        let challenge =
            hello.get_document("speculativeAuthenticate").unwrap().get_binary_generic("payload").unwrap();
        assert!(challenge.starts_with(b"r=abc"));
        // Half a login is none.
        let db = stranger.database("admin");
        assert_eq!(outcome(&db, doc! { "listShards": 1 }).await, 13);
        assert_eq!(
            outcome(&db, doc! { "saslContinue": 1, "conversationId": 1, "payload": binary("") }).await,
            18
        );
        assert_eq!(
            outcome(&db, doc! { "insert": "c", "documents": [{ "text": "x".repeat(100_000) }] }).await,
            13
        );
        for (command, mechanism) in
            [("saslStart", "PLAIN"), ("saslStart", "GSSAPI"), ("authenticate", "MONGODB-X509")]
        {
            let error =
                stranger.database("$external").run_command(doc! { command: 1, "mechanism": mechanism }).await;
            assert!(error.unwrap_err().to_string().contains(&format!("{mechanism:?} is not supported")));
        }
    });
}

#[test]
fn a_changed_role_or_a_dropped_user_counts_at_once_on_every_shard_and_proxy() {
    run(async {
        let cluster = secured().await;
        let (root, other) = (&cluster.root, Proxy::start(cluster.sets.settings()).await.unwrap());
        spread(root, "roles").await;
        let reading = |database: &str| {
            vec![doc! { "resource": { "db": database, "collection": "" }, "actions": ["find"] }]
        };
        admin(root, doc! { "createRole": "zInner", "privileges": reading("roles"), "roles": [] }).await;
        admin(root, doc! { "createRole": "outer", "privileges": reading("config"), "roles": ["zInner"] })
            .await;
        let here = cluster.user("changing", &[role("outer", "admin")]).await;
        let there = log_in(&cluster.sets.uri_of(&other), "changing").await;
        let expect = async |data: i32, catalog: i32| {
            for client in [&here, &there] {
                assert_eq!(outcome(&client.database("roles"), on_second_shard()).await, data);
                assert_eq!(outcome(&client.database("config"), doc! { "find": "chunks" }).await, catalog);
            }
        };
        expect(0, 0).await;
        let mut buffered =
            here.database("roles").collection::<Document>("c").find(doc! {}).batch_size(2).await.unwrap();
        admin(root, doc! { "revokePrivilegesFromRole": "zInner", "privileges": reading("roles") }).await;
        expect(13, 0).await;
        assert!((&mut buffered).try_collect::<Vec<_>>().await.is_err());
        admin(root, doc! { "dropRole": "outer" }).await;
        admin(root, doc! { "grantRolesToUser": "changing", "roles": [role("read", "roles")] }).await;
        expect(0, 13).await;

        admin(root, doc! { "dropUser": "changing" }).await;
        expect(13, 13).await;
        let namesake = cluster.user("changing", &[role("root", "admin")]).await;
        assert_eq!(outcome(&namesake.database("roles"), on_second_shard()).await, 0);
        expect(13, 13).await;
        other.shutdown().await;
    });
}

#[test]
fn a_user_made_around_the_proxies_reaches_every_shard_and_a_shards_own_stays() {
    run(async {
        let cluster = secured().await;
        let [first, second] =
            [log_in(&cluster.sets.uri(0), "root").await, log_in(&cluster.sets.uri(1), "root").await];
        admin(&second, doc! { "createUser": "local", "pwd": PASSWORD, "roles": [] }).await;
        admin(&first, doc! { "createUser": "around", "pwd": PASSWORD, "roles": [] }).await;
        let has = async |name: &str| {
            !admin(&second, doc! { "usersInfo": name }).await.get_array("users").unwrap().is_empty()
        };
        eventually("the user is copied", async || has("around").await).await;
        admin(&first, doc! { "dropUser": "around" }).await;
        eventually("the copy is dropped", async || !has("around").await).await;
        assert!(has("local").await);
        assert_eq!(
            outcome(&log_in(&cluster.uri(), "local").await.database("admin"), doc! { "ping": 1 }).await,
            18
        );
    });
}

#[test]
fn restrictions_are_checked_against_the_clients_address() {
    run(async {
        let cluster = secured().await;
        let only = |field: &str, range: &str| vec![doc! { field: [range] }];
        let far = doc! { "createRole": "far", "privileges": [], "roles": [], "authenticationRestrictions": only("clientSource", "10.0.0.0/8") };
        admin(&cluster.root, far).await;
        for (name, roles, restrictions, expected) in [
            ("near", vec![], only("clientSource", "127.0.0.0/24"), 0),
            ("exact", vec![], only("serverAddress", "127.0.0.1"), 0),
            ("remote", vec![], only("clientSource", "10.1.1.1"), 18),
            ("inheriting", vec!["far"], only("clientSource", "127.0.0.1"), 18),
        ] {
            admin(&cluster.root, doc! { "createUser": name, "pwd": PASSWORD, "roles": roles, "authenticationRestrictions": restrictions }).await;
            let found =
                outcome(&log_in(&cluster.uri(), name).await.database("admin"), doc! { "ping": 1 }).await;
            assert_eq!(found, expected, "{name}");
        }
    });
}

#[test]
fn cursors_and_transactions_belong_to_their_user() {
    run(async {
        let cluster = secured().await;
        spread(&cluster.root, "owned").await;
        let roles = [role("readWrite", "owned")];
        let (owner, other) = (cluster.user("owner", &roles).await, cluster.user("other", &roles).await);
        let (db, mut session) = (owner.database("owned"), owner.start_session().await.unwrap());
        let opened =
            db.run_command(doc! { "find": "c", "batchSize": 1 }).session(&mut session).await.unwrap();
        let id = number(opened.get_document("cursor").unwrap(), "id");
        let (more, kill) = (
            doc! { "getMore": id, "collection": "c", "batchSize": 1 },
            doc! { "killCursors": "c", "cursors": [id] },
        );
        let mut writing = owner.start_session().await.unwrap();
        writing.start_transaction().await.unwrap();
        db.collection("c").insert_one(doc! { "_id": 5, "k": 5 }).session(&mut writing).await.unwrap();

        let sessions = vec![session.id().clone(), writing.id().clone()];
        assert_eq!(outcome(&other.database("owned"), more.clone()).await, 13);
        assert_eq!(outcome(&other.database("owned"), kill.clone()).await, 13);
        assert_eq!(outcome(&other.database("admin"), doc! { "killAllSessions": [] }).await, 13);
        for command in [
            doc! { "endSessions": &sessions },
            doc! { "killSessions": &sessions },
            doc! { "killSessions": [] },
        ] {
            admin(&other, command).await;
        }
        db.run_command(more.clone()).session(&mut session).await.unwrap();
        writing.commit_transaction().await.unwrap();
        assert_eq!(outcome(&cluster.root.database("owned"), kill).await, 0);
        assert!(db.run_command(more).session(&mut session).await.is_err());
        let direct = log_in(&cluster.sets.uri(1), "root").await.database("admin");
        let idle = [
            doc! { "$currentOp": { "idleCursors": true, "allUsers": true } },
            doc! { "$match": { "type": "idleCursor", "ns": "owned.c" } },
        ];
        assert_eq!(direct.aggregate(idle).await.unwrap().try_collect::<Vec<_>>().await.unwrap(), []);

        // Neither the abort of a write on two shards, nor a dropped user, may leave a document locked.
        writing.start_transaction().await.unwrap();
        let c = db.collection::<Document>("c");
        c.update_one(doc! { "k": 1 }, doc! { "$inc": { "n": 1 } }).session(&mut writing).await.unwrap();
        c.update_one(doc! { "k": -1 }, doc! { "$inc": { "n": 1 } }).session(&mut writing).await.unwrap();
        writing.abort_transaction().await.unwrap();
        let touch = doc! { "update": "c", "updates": [{ "q": {}, "u": { "$inc": { "m": 1 } }, "multi": true }], "maxTimeMS": 30_000 };
        assert_eq!(outcome(&other.database("owned"), touch.clone()).await, 0);
        writing.start_transaction().await.unwrap();
        c.update_one(doc! { "k": 1 }, doc! { "$inc": { "n": 1 } }).session(&mut writing).await.unwrap();
        admin(&cluster.root, doc! { "dropUser": "owner" }).await;
        admin(&cluster.root, doc! { "moveChunk": "owned.c", "find": { "k": 1 }, "to": "rs0" }).await;
        assert_eq!(outcome(&other.database("owned"), touch).await, 0);
    });
}

#[test]
fn narrow_rights_reach_through_views_joins_and_streams_and_no_further() {
    run(async {
        let cluster = secured().await;
        let (root, db) = (&cluster.root, cluster.root.database("narrow"));
        spread(root, "narrow").await;
        // Too large to travel inside a command, so a join needs a temporary collection.
        db.collection("c")
            .insert_many((2..8).map(|id| doc! { "_id": id, "k": id, "padding": "x".repeat(1 << 20) }))
            .await
            .unwrap();
        db.run_command(doc! { "create": "v", "viewOn": "c", "pipeline": [{ "$unset": "secret" }] })
            .await
            .unwrap();
        let mut clients = vec![cluster.user("wide", &[role("read", "narrow")]).await];
        for name in ["c", "v"] {
            let privilege = doc! { "resource": { "db": "narrow", "collection": name }, "actions": ["find", "changeStream"] };
            admin(
                root,
                doc! { "createRole": format!("only_{name}"), "privileges": [privilege], "roles": [] },
            )
            .await;
            clients
                .push(cluster.user(&format!("only_{name}"), &[role(&format!("only_{name}"), "admin")]).await);
        }
        let join = |from: &str| {
            vec![
                doc! { "$lookup": { "from": from, "localField": "k", "foreignField": "k", "as": "same" } },
                doc! { "$project": { "n": { "$size": "$same" } } },
                doc! { "$sort": { "_id": 1 } },
            ]
        };
        for (subject, from, allowed) in
            [("c", "c", [0, 1]), ("v", "v", [0, 2]), ("v", "c", [0, 0]), ("c", "v", [0, 0])]
        {
            for (index, client) in clients.iter().enumerate() {
                let cursor = client
                    .database("narrow")
                    .collection::<Document>(subject)
                    .aggregate(join(from))
                    .batch_size(3)
                    .await;
                match cursor {
                    Ok(cursor) if allowed.contains(&index) => {
                        assert_eq!(
                            ids(&cursor.try_collect::<Vec<_>>().await.unwrap()),
                            Vec::from_iter(-2..8)
                        );
                    }
                    Err(error) if !allowed.contains(&index) => {
                        assert_eq!(crate::harness::driver_code(&error), Some(13))
                    }
                    other => panic!("user {index}, {subject} with {from}: {:?}", other.map(drop)),
                }
            }
        }
        // With the whole key, one shard gets the view's pipeline on the collection behind it.
        for (client, expected) in clients.iter().zip([0, 13, 0]) {
            assert_eq!(
                outcome(&client.database("narrow"), doc! { "find": "v", "filter": { "k": 1 } }).await,
                expected
            );
        }
        let temporary = doc! { "find": "_shardgate.tmp.0.1" };
        assert_eq!(outcome(&clients[0].database("narrow"), temporary).await, 13);

        let c = clients[1].database("narrow").collection::<Document>("c");
        let watch = c
            .watch()
            .pipeline([doc! { "$unset": "ns" }])
            .full_document(mongodb::options::FullDocumentType::UpdateLookup);
        let mut changes = watch.await.unwrap().with_type::<Document>();
        db.collection::<Document>("c")
            .update_one(doc! { "k": -1 }, doc! { "$set": { "n": 1 } })
            .await
            .unwrap();
        admin(
            root,
            doc! { "moveChunk": "narrow.c", "find": { "k": -1 }, "to": "rs1", "_waitForDelete": true },
        )
        .await;
        let event = changes.try_next().await.unwrap().unwrap();
        assert_eq!(number(event.get_document("fullDocument").unwrap(), "n"), 1);
    });
}

#[test]
fn the_start_and_add_shard_name_what_is_wrong_with_an_account_and_never_its_password() {
    run(async {
        let cluster = secured().await;
        admin(
            &cluster.root,
            doc! { "createUser": "weak", "pwd": PROXY_PASSWORD, "roles": ["readWriteAnyDatabase"] },
        )
        .await;
        admin(&cluster.root, doc! { "createUser": "bare", "pwd": PROXY_PASSWORD, "roles": [] }).await;
        let account = format!("shardgate:{PROXY_PASSWORD}@");
        for (replacement, expected) in [
            (String::new(), "it requires authentication"),
            (format!("shardgate:{PROXY_PASSWORD}x@"), "refuses the login of shardgate@admin"),
            (format!("weak:{PROXY_PASSWORD}@"), "weak@admin lacks appendOplogNote, getCmdLineOpts"),
            (format!("bare:{PROXY_PASSWORD}@"), "convertToCapped on _shardgate.bell"),
            (
                format!("root:{PASSWORD}@"),
                "root@admin lacks impersonate on the cluster; find on admin.system.keys.",
            ),
            ("shardgate@".to_owned(), "set password_file"),
        ] {
            let mut settings = cluster.sets.settings();
            settings.backend = settings.backend.replace(&account, &replacement);
            let error = format!("{:?}", Proxy::start(settings).await.err().unwrap());
            assert!(error.contains(expected) && !error.contains(PROXY_PASSWORD), "{error}");
        }
        let (mut settings, file) = (cluster.sets.settings(), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, format!("{PROXY_PASSWORD}\r\n")).unwrap();
        (settings.backend, settings.password_file) =
            (settings.backend.replace(&account, "shardgate@"), Some(file.path().into()));
        Proxy::start(settings).await.unwrap().shutdown().await;

        let (certificate, authority) =
            (cluster.sets.certificate.to_str().unwrap(), cluster.sets.pki.authority());
        let tls = [
            "--tlsMode",
            "preferTLS",
            "--tlsCertificateKeyFile",
            certificate,
            "--tlsCAFile",
            authority.to_str().unwrap(),
        ];
        let open = ReplicaSet::start_with("open", 1, &tls).await.unwrap();
        let add = async || {
            cluster
                .root
                .database("admin")
                .run_command(doc! { "addShard": open.seed() })
                .await
                .unwrap_err()
                .to_string()
        };
        assert!(add().await.contains("give the replica set the proxy's account"));
        let direct = connect(&open.uri()).await;
        admin(&direct, super::documented_role()).await;
        admin(&direct, doc! { "createUser": "shardgate", "pwd": PROXY_PASSWORD, "roles": ["shardgate"] })
            .await;
        assert!(add().await.contains("doesn't enforce access control"));

        let db = cluster.root.database("admin");
        for command in [
            doc! { "dropUser": "shardgate" },
            doc! { "updateUser": "shardgate", "pwd": "new" },
            doc! { "revokeRolesFromUser": "shardgate", "roles": ["shardgate"] },
            doc! { "dropRole": "shardgate" },
            doc! { "dropAllRolesFromDatabase": 1 },
        ] {
            assert_eq!(outcome(&db, command).await, 20);
        }
        assert!(!admin(&cluster.root, doc! { "listShards": 1 }).await.to_string().contains(PROXY_PASSWORD));
    });
}

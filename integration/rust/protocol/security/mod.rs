//! Authentication and TLS, on replica sets that require both.

mod accounts;
mod backup;
mod cursors;
mod guardrails;
mod journey;
mod legacy;
mod logins;
mod outage;
mod page;
mod privileges;
mod recovery;
mod repair;
mod restore;
mod tls;
mod transactions;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use bson::{Document, doc};
use futures_util::future::join_all;
use mongodb::options::{AuthMechanism, ClientOptions, Credential};
use mongodb::{Client, Database};
use shardgate::dev::ReplicaSet;
use shardgate::{Proxy, Settings};
use tokio::sync::OnceCell;

use crate::harness::{Pki, connect, driver_code};

/// Of every user but the proxy's account.
const PASSWORD: &str = "pencil";
const PROXY_PASSWORD: &str = "s3cret-of-the-proxy";

/// Sets that take only TLS with a client certificate. Each has its own `root`, and the proxy's account.
struct Sets {
    sets: Vec<ReplicaSet>,
    pki: Pki,
    certificate: PathBuf,
}

struct Secured {
    proxy: Proxy,
    sets: Sets,
    root: Client,
}

/// Two shards, with the balancer stopped.
async fn secured() -> &'static Secured {
    static SHARED: OnceCell<Secured> = OnceCell::const_new();
    let start = async || {
        let cluster = Secured::start(Sets::start(&[1, 1]).await).await;
        admin(&cluster.root, doc! { "addShard": cluster.sets.sets[1].seed() }).await;
        admin(&cluster.root, doc! { "balancerStop": 1 }).await;
        cluster
    };
    SHARED.get_or_init(start).await
}

impl Sets {
    async fn start(members: &[usize]) -> Self {
        Self::start_from(0, members).await
    }

    /// The sets' names count from `first`.
    async fn start_from(first: usize, members: &[usize]) -> Self {
        let pki = Pki::new();
        let (certificate, authority) = (pki.issue("127.0.0.1"), pki.authority());
        let start = async |(index, &members)| {
            let key = key_file(&pki, &format!("key{index}"));
            // Members can be told to require TLS later, and the set is formed without.
            let args =
                ["--keyFile", &key, "--tlsMode", "preferTLS", "--tlsCAFile", authority.to_str().unwrap()];
            let args = [&args[..], &["--tlsCertificateKeyFile", certificate.to_str().unwrap()]].concat();
            let set = ReplicaSet::start_with(&format!("rs{}", first + index), members, &args).await.unwrap();
            add_root(&set.uri()).await;
            let root = log_in(&set.uri(), "root").await;
            admin(&root, documented_role()).await;
            let concern = doc! { "w": members as i32 };
            admin(&root, doc! { "createUser": "shardgate", "pwd": PROXY_PASSWORD, "roles": ["shardgate"], "writeConcern": concern }).await;
            for member in set.members() {
                admin(
                    &log_in(&member.uri(), "root").await,
                    doc! { "setParameter": 1, "tlsMode": "requireTLS" },
                )
                .await;
            }
            set
        };
        Self { sets: join_all(members.iter().enumerate().map(start)).await, pki, certificate }
    }

    fn tls_options(&self) -> String {
        format!(
            "tlsCAFile={}&tlsCertificateKeyFile={}",
            self.pki.authority().display(),
            self.certificate.display()
        )
    }

    fn uri(&self, index: usize) -> String {
        format!("{}&{}", self.sets[index].uri(), self.tls_options())
    }

    fn settings(&self) -> Settings {
        let mut settings =
            Settings::new(self.uri(0).replace("://", &format!("://shardgate:{PROXY_PASSWORD}@")));
        settings.listen.set_port(0);
        settings.tls_certificate_key_file = Some(self.certificate.clone());
        settings
    }

    fn uri_of(&self, proxy: &Proxy) -> String {
        format!("{}&{}", proxy.uri(), self.tls_options())
    }
}

impl Secured {
    async fn start(sets: Sets) -> Self {
        let proxy = Proxy::start(sets.settings()).await.unwrap();
        Self { root: log_in(&sets.uri_of(&proxy), "root").await, proxy, sets }
    }

    fn uri(&self) -> String {
        self.sets.uri_of(&self.proxy)
    }

    /// Makes a user in `admin`, and logs in as it.
    async fn user(&self, name: &str, roles: &[Document]) -> Client {
        admin(&self.root, doc! { "createUser": name, "pwd": PASSWORD, "roles": roles }).await;
        log_in(&self.uri(), name).await
    }
}

/// Shards `c` on `k`, and puts the keys from 0 up on rs1. It has the documents -2 to 1.
async fn spread(root: &Client, database: &str) {
    let name = format!("{database}.c");
    admin(root, doc! { "shardCollection": &name, "key": { "k": 1 } }).await;
    admin(root, doc! { "split": &name, "middle": { "k": 0 } }).await;
    admin(root, doc! { "moveChunk": &name, "find": { "k": 0 }, "to": "rs1", "_waitForDelete": true }).await;
    let documents = (-2..2).map(|id| doc! { "_id": id, "k": id, "secret": id });
    root.database(database).collection("c").insert_many(documents).await.unwrap();
}

/// The role that the manual gives, so that every test here shows it to be enough.
fn documented_role() -> Document {
    let manual = include_str!("../../../../docs/adopting.md");
    let role =
        manual.split_once("db.getSiblingDB(\"admin\").runCommand(").unwrap().1.split_once(")\n").unwrap().0;
    bson::serialize_to_document(&serde_json::from_str::<serde_json::Value>(role).unwrap()).unwrap()
}

fn key_file(pki: &Pki, name: &str) -> String {
    let path = pki.authority().with_file_name(name);
    fs::write(&path, format!("{:032x}", rand::random::<u128>())).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    path.to_str().unwrap().to_owned()
}

/// A server without users lets a local client make the first.
async fn add_root(uri: &str) {
    admin(&connect(uri).await, doc! { "createUser": "root", "pwd": PASSWORD, "roles": ["root"] }).await;
}

async fn log_in(uri: &str, name: &str) -> Client {
    log_in_with(uri, name, PASSWORD, None).await
}

async fn log_in_with(uri: &str, name: &str, password: &str, mechanism: Option<AuthMechanism>) -> Client {
    let mut options = ClientOptions::parse(uri).await.unwrap();
    let credential = Credential::builder().username(name.to_owned()).password(password.to_owned());
    options.app_name.get_or_insert_with(|| "shardgate-test".to_owned());
    (options.credential, options.retry_reads) = (Some(credential.mechanism(mechanism).build()), Some(false));
    Client::with_options(options).unwrap()
}

async fn admin(client: &Client, command: Document) -> Document {
    let reply = client.database("admin").run_command(command.clone()).await;
    reply.unwrap_or_else(|error| panic!("{command} gave {error}"))
}

/// The error code, or 0.
async fn outcome(database: &Database, command: Document) -> i32 {
    match database.run_command(command).await {
        Ok(reply) => crate::harness::code(&reply).unwrap_or(0) as i32,
        Err(error) if matches!(*error.kind, mongodb::error::ErrorKind::Authentication { .. }) => 18,
        Err(error) => driver_code(&error).unwrap_or_else(|| panic!("{error}")),
    }
}

fn role(name: &str, database: &str) -> Document {
    doc! { "role": name, "db": database }
}

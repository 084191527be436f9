//! The cursor or transaction behind a pin, as an operator needs to know it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bson::{DateTime, Uuid};
use sha2::{Digest, Sha256};

use crate::cluster::auth::User;
use crate::core::routing::Namespace;
use crate::core::wire::DocBuf;

/// mongod's limit, which a client of the proxy could exceed.
const APPLICATION_CHARS_MAX: usize = 128;

/// The connection on which a command came.
pub struct Peer<'a> {
    pub address: SocketAddr,
    /// The address of ours that it connected to.
    pub proxy: SocketAddr,
    pub application: Option<&'a str>,
    /// Its driver takes the proxies for a replica set, and so may send no `recoveryToken`.
    pub sees_replica_set: bool,
}

pub enum Subject {
    Cursor { id: i64, namespace: Namespace },
    Transaction { session: Uuid },
}

pub struct Holder {
    subject: Subject,
    client: Option<SocketAddr>,
    proxy: Option<SocketAddr>,
    application: Option<String>,
    user: Option<Arc<User>>,
    pub began: DateTime,
    /// The time of its last use, in milliseconds since the Unix epoch.
    used: AtomicI64,
}

impl Holder {
    pub fn new(subject: Subject, peer: Option<&Peer>, user: Option<&Arc<User>>) -> Arc<Holder> {
        let (began, application) = (DateTime::now(), peer.and_then(|peer| peer.application));
        Arc::new(Holder {
            subject,
            client: peer.map(|peer| peer.address),
            proxy: peer.map(|peer| peer.proxy),
            application: application.map(|name| name.chars().take(APPLICATION_CHARS_MAX).collect()),
            user: user.cloned(),
            began,
            used: began.timestamp_millis().into(),
        })
    }

    pub fn note_use(&self) {
        self.used.store(DateTime::now().timestamp_millis(), Relaxed);
    }

    /// A cursor's id is text here, since JSON would round it.
    pub fn describe(&self) -> DocBuf {
        let user = self.user.as_ref().map(|user| format!("{}@{}", user.name, user.database));
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        let (kind, id, namespace, command) = match &self.subject {
            Subject::Cursor { id, namespace } => {
                let (database, collection) = (quoted(namespace.database()), quoted(namespace.collection()));
                let kill = format!("{{killCursors: {collection}, cursors: [Long(\"{id}\")]}}");
                let command = format!("db.getSiblingDB({database}).runCommand({kill})");
                ("cursor", id.to_string(), Some(namespace.as_str()), command)
            }
            Subject::Transaction { session } => {
                let digest = BASE64_STANDARD.encode(Sha256::digest(user.as_deref().unwrap_or_default()));
                let lsid = format!("{{id: UUID(\"{session}\"), uid: BinData(0, \"{digest}\")}}");
                let command = format!("db.adminCommand({{killAllSessionsByPattern: [{{lsid: {lsid}}}]}})");
                ("transaction", session.to_string(), None, command)
            }
        };
        raw! {
            "kind" => kind, "id" => id, "ns" => namespace,
            "proxy" => self.proxy.map(|address| address.to_string()),
            "client" => self.client.map(|address| address.to_string()),
            "appName" => &self.application, "user" => user,
            "began" => self.began, "lastUsed" => DateTime::from_millis(self.used.load(Relaxed)),
            "cure" => format!("Have its client end it, or run this on its proxy: {command}"),
        }
    }
}

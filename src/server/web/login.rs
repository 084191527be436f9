//! Who may see the status page. It shows names and keys, so it needs a login whenever clients do.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::listener::Ends;
use crate::cluster::auth::{Privileges, Resource, admits, scram};
use crate::cluster::context::Cluster;
use crate::core::error::{Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf};
use crate::server::authorization::Directory;

pub enum Refusal {
    NeedsLogin,
    Forbidden(&'static str),
    Unavailable(Error),
}

/// Checks the request's login, and returns the viewer's privileges, or `None` if authentication is off.
pub async fn admit(
    cluster: &Cluster,
    headers: &HeaderMap,
    ends: Ends,
) -> Result<Option<Privileges>, Refusal> {
    if cluster.account().is_none() {
        let is_open = cluster.settings.allow_unauthenticated
            || (ends.peer.to_canonical().is_loopback() && names_no_site(headers));
        let cure = "Without authentication, this page is only for this machine, by its IP address or as localhost. \
                    Give the proxy an account, or pass --allow-unauthenticated.\n";
        return is_open.then_some(None).ok_or(Refusal::Forbidden(cure));
    }
    let (name, password) = credentials(headers).ok_or(Refusal::NeedsLogin)?;
    let user = log_in(cluster, &name, password).await.map_err(Refusal::Unavailable)?;
    let Some(user) = user.filter(|user| admits(user.doc(), ends.peer, ends.local)) else {
        tracing::info!(client = %ends.peer, "a login to the status page failed");
        return Err(Refusal::NeedsLogin);
    };
    let privileges = Privileges::new(user.doc().array("inheritedPrivileges"));
    let may_look = privileges.allow("listShards", Resource::Cluster)
        && privileges.allow_on("find", &Namespace::new("config", "chunks"));
    may_look.then_some(Some(privileges)).ok_or(Refusal::Forbidden(
        "This page needs listShards, and find on config.chunks, as the role clusterMonitor has.\n",
    ))
}

/// `name` is that of a user in `admin`, or else `user@database`.
async fn log_in(cluster: &Cluster, name: &str, password: String) -> Result<Option<DocBuf>> {
    let mut found = Directory::look_up(cluster, "admin", name).await?;
    if let (None, Some((name, database))) =
        (&found, name.rsplit_once('@').filter(|(_, database)| Namespace::check_database(database).is_ok()))
    {
        found = Directory::look_up(cluster, database, name).await?;
    }
    let is_right = move |user: &DocBuf| {
        scram::is_password(
            user.doc().doc("credentials").unwrap_or(Doc::EMPTY),
            user.doc().str("user").unwrap_or_default(),
            &password,
        )
    };
    tokio::task::spawn_blocking(move || found.filter(is_right)).await.map_err(Error::internal)
}

fn credentials(headers: &HeaderMap) -> Option<(String, String)> {
    let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let text = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    let (name, password) = text.split_once(':').filter(|(name, _)| {
        scheme.eq_ignore_ascii_case("basic") && !name.is_empty() && !name.contains('\0')
    })?;
    Some((name.to_owned(), password.to_owned()))
}

/// Whether the `Host` header is absent, `localhost` or an IP address. This stops DNS rebinding, by which a
/// site could read the page through its visitor's browser.
fn names_no_site(headers: &HeaderMap) -> bool {
    let authority = headers.get(HOST).and_then(|host| host.to_str().ok()?.parse::<Authority>().ok());
    authority.is_none_or(|own| {
        own.host() == "localhost" || own.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        match self {
            Refusal::NeedsLogin => {
                let (challenge, text) = (
                    r#"Basic realm="shardgate", charset="UTF-8""#,
                    "Log in as a MongoDB user: NAME, or NAME@DATABASE.\n",
                );
                (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, challenge)], text).into_response()
            }
            Refusal::Forbidden(text) => (StatusCode::FORBIDDEN, text).into_response(),
            Refusal::Unavailable(error) => {
                tracing::info!(%error, "can't check a login to the status page");
                (StatusCode::SERVICE_UNAVAILABLE, "The shard that knows the users is out of reach.\n")
                    .into_response()
            }
        }
    }
}

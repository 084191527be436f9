//! A client's login: `saslStart`, which may come inside `hello`, and `saslContinue`.

use super::client::Client;
use super::report::ReportLogin;
use crate::cluster::auth::admits;
use crate::cluster::auth::scram::{self, Greeting, Keys, Mechanism, Verifier};
use crate::core::error::{Code, Error, Result};
use crate::core::wire::{Doc, DocBuf, List};
use crate::server::authorization::UserSource;

/// The state of a login that has started and not finished.
pub struct Exchange {
    /// The user, as `usersInfo` showed it.
    found: DocBuf,
    step: Step,
}

enum Step {
    Proof {
        verifier: Verifier,
        skips_empty: bool,
    },
    /// Older drivers end with an empty message.
    Empty(Keys),
}

impl Client {
    pub(super) async fn start_login(&mut self, database: &str, request: Doc<'_>) -> Result<DocBuf> {
        let cluster = &self.frontend.router.cluster;
        self.exchange = None;
        if cluster.account().is_none() {
            let cause = "this proxy has no account, and so authenticates no clients";
            let cure =
                "leave the credentials out of the client's URI, or put an account in the proxy's --backend";
            return Err(Error::new(Code::AUTHENTICATION_FAILED, format!("{cause}; {cure}")));
        }
        let name = request.str("mechanism").unwrap_or_default();
        let mechanism = Mechanism::named(name).filter(|_| request.has("saslStart")).ok_or_else(|| {
            let message =
                format!("the mechanism {name:?} is not supported; use SCRAM-SHA-256 or SCRAM-SHA-1");
            Error::new(Code::NO_SUCH_MECHANISM, message)
        })?;
        let source = self.user_source()?;
        if !source.mechanisms(cluster, &self.frontend.router.users).await?.contains(&mechanism) {
            let message =
                format!("the mechanism {name:?} is not among the replica set's authenticationMechanisms");
            return Err(Error::new(Code::NO_SUCH_MECHANISM, message));
        }
        let greeting =
            payload(request).and_then(Greeting::parse).ok_or_else(|| self.failed(None, "malformed"))?;
        let found = source.look_up(cluster, database, &greeting.user).await?;
        let found = found.ok_or_else(|| self.failed(None, "no such user"))?;
        let credentials = found.doc().doc("credentials").unwrap_or(Doc::EMPTY);
        let (verifier, challenge) =
            greeting.challenge(mechanism, credentials, &scram::nonce()).ok_or_else(|| {
                let message =
                    format!("the user has no credentials for {name}; use the other SCRAM mechanism");
                Error::new(Code::NO_SUCH_MECHANISM, message)
            })?;
        let skips_empty = request.doc("options").is_some_and(|options| options.flag("skipEmptyExchange"));
        self.exchange = Some(Box::new(Exchange { found, step: Step::Proof { verifier, skips_empty } }));
        Ok(answer(&challenge, false))
    }

    pub(super) async fn continue_login(&mut self, request: Doc<'_>) -> Result<DocBuf> {
        let no_start = || Error::new(Code(17, "ProtocolError"), "saslContinue needs a saslStart before it");
        let Exchange { found, step } = *self.exchange.take().ok_or_else(no_start)?;
        let (keys, message) = match step {
            Step::Empty(keys) => (keys, String::new()),
            Step::Proof { verifier, skips_empty } => {
                let proved = payload(request).and_then(|proof| verifier.verify(proof));
                let (keys, message) = proved.ok_or_else(|| self.failed(Some(&found), "wrong password"))?;
                if !skips_empty {
                    self.exchange = Some(Box::new(Exchange { found, step: Step::Empty(keys) }));
                    return Ok(answer(&message, false));
                }
                (keys, message)
            }
        };
        // The password may have changed since `saslStart`. The old one must neither let the client in nor
        // replace the user's keys, so the user is read again.
        let (router, text) = (&self.frontend.router, |field| found.doc().str(field).unwrap_or_default());
        let source = self.user_source()?;
        let current = source.look_up(&router.cluster, text("db"), text("user")).await?;
        let current =
            current.filter(|current| current.doc().get("credentials") == found.doc().get("credentials"));
        let current = current.ok_or_else(|| self.failed(Some(&found), "changed meanwhile"))?;
        if !admits(current.doc(), self.peer.ip(), self.local) {
            return Err(self.failed(Some(&found), "authenticationRestrictions"));
        }
        if matches!(source, UserSource::Copies(_)) {
            self.report_login = Some(Box::new(ReportLogin { found: current, keys }));
            return Ok(answer(&message, true));
        }
        let user = router.users.admit(&router.cluster, current.doc(), keys);
        if self.user.as_ref().is_some_and(|first| first.serial != user.serial && !first.is_dropped()) {
            let message = "a connection can be logged in as only one user; log out first, or open another";
            return Err(Error::new(Code::AUTHENTICATION_FAILED, message));
        }
        self.user = Some(user);
        Ok(answer(&message, true))
    }

    /// Answers `saslSupportedMechs`, which names a user as `database.name`.
    pub(super) async fn mechanisms_of(&self, user: &str) -> Option<List> {
        let (cluster, (database, name)) = (&self.frontend.router.cluster, user.split_once('.')?);
        cluster.account()?;
        let source = self.user_source().ok()?;
        let found = source.look_up(cluster, database, name).await.ok()??;
        let credentials = found.doc().doc("credentials")?;
        let enabled = source.mechanisms(cluster, &self.frontend.router.users).await.ok()?;
        Some(enabled.iter().map(|mechanism| mechanism.name()).filter(|name| credentials.has(name)).collect())
    }

    /// Only the log tells why a login failed. It leaves out an unknown user name, which may be a password.
    fn failed(&self, user: Option<&DocBuf>, cause: &str) -> Error {
        let user = user.and_then(|user| user.doc().str("_id"));
        tracing::info!(client = %self.peer, user, cause, "a login failed");
        Error::new(Code::AUTHENTICATION_FAILED, "Authentication failed.")
    }
}

fn payload(request: Doc<'_>) -> Option<&[u8]> {
    Some(request.get("payload")?.as_binary()?.1)
}

fn answer(message: &str, is_done: bool) -> DocBuf {
    raw! { "conversationId" => 1, "done" => is_done, "payload" => message.as_bytes(), "ok" => 1.0 }
}

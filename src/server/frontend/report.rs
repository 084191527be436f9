//! The one report that a client may ask for after its login was checked against copies of its user.

use super::client::Client;
use crate::cluster::auth::needs_login;
use crate::cluster::auth::scram::Keys;
use crate::core::command::Command;
use crate::core::error::Result;
use crate::core::wire::DocBuf;
use crate::server::admin;
use crate::server::authorization::{Rules, UserSource, unregistered_user};

/// A login that leaves its connection unauthenticated for every other command.
pub struct ReportLogin {
    /// The user, as `usersInfo` showed it.
    pub found: DocBuf,
    pub keys: Keys,
}

impl Client {
    pub(super) fn user_source(&self) -> Result<UserSource> {
        UserSource::for_client(&self.frontend.router.cluster, self.application.as_deref())
    }

    pub(super) async fn report(&mut self, command: &Command<'_>) -> Result<DocBuf> {
        let ReportLogin { found, keys } =
            *self.report_login.take().ok_or_else(|| needs_login(command.name))?;
        let (cluster, text) =
            (&self.frontend.router.cluster, |field| found.doc().str(field).unwrap_or_default());
        // The oldest shard may be back by now, and may no longer have the user.
        let current = self.user_source()?.look_up(cluster, text("db"), text("user")).await?;
        let current = current.filter(|own| own.doc().get("credentials") == found.doc().get("credentials"));
        let user = unregistered_user(current.ok_or_else(|| needs_login(command.name))?.doc(), keys);
        Rules { user: &user, privileges: &user.privileges.load(), command }.declared()?;
        admin::run(cluster, command, None, None).await
    }
}

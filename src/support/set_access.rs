//! The account and the TLS files for one replica set, where they differ from those in the backend's URI.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mongodb::options::{ClientOptions, Tls, TlsOptions};
use serde::Deserialize;

/// How the proxy reaches one replica set. Whatever is `None` is as the URI says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SetAccess {
    /// The name of the proxy's account on this set.
    pub user: Option<String>,
    /// The database of that account.
    pub auth_source: Option<String>,
    /// Holds the password of that account.
    pub password_file: Option<PathBuf>,
    /// Whether to use TLS. Naming either file turns it on.
    pub tls: Option<bool>,
    /// The authorities that have signed the members' certificates.
    pub tls_ca_file: Option<PathBuf>,
    /// The certificate and key that the proxy shows to the members.
    pub tls_certificate_key_file: Option<PathBuf>,
}

impl SetAccess {
    /// `has_account` says whether the backend's URI names a user.
    pub(crate) fn check(&self, has_account: bool) -> Result<()> {
        ensure!(
            self.password_file.is_some() || (self.user.is_none() && self.auth_source.is_none()),
            "an account of its own needs a password_file of its own"
        );
        ensure!(
            self.password_file.is_none() || has_account,
            "it has an account and the backend has none, so clients would use it without logging in; turn on access \
             control on every replica set, or on none"
        );
        ensure!(self.tls != Some(false) || !self.has_tls_files(), "it names TLS files, but has tls = false");
        Ok(())
    }

    pub(crate) fn apply(&self, options: &mut ClientOptions) -> Result<()> {
        if let Some(path) = &self.password_file {
            let account = options.credential.get_or_insert_default();
            account.username = self.user.clone().or(account.username.take());
            account.source = self.auth_source.clone().or(account.source.take());
            account.password = Some(read_password(path)?);
        }
        if self.tls == Some(false) {
            options.tls = Some(Tls::Disabled);
        } else if self.tls == Some(true) || self.has_tls_files() {
            let mut files = match options.tls.take() {
                Some(Tls::Enabled(files)) => files,
                _ => TlsOptions::default(),
            };
            files.ca_file_path = self.tls_ca_file.clone().or(files.ca_file_path);
            files.cert_key_file_path = self.tls_certificate_key_file.clone().or(files.cert_key_file_path);
            options.tls = Some(Tls::Enabled(files));
        }
        Ok(())
    }

    fn has_tls_files(&self) -> bool {
        self.tls_ca_file.is_some() || self.tls_certificate_key_file.is_some()
    }
}

/// What a password file holds, less the line end and the byte order mark that editors add.
pub fn read_password(path: &Path) -> Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("can't read password_file {}", path.display()))?;
    let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(
        !password.is_empty() && !password.contains(['\r', '\n']),
        "password_file {} must hold the password alone, on one line",
        path.display()
    );
    Ok(password.to_owned())
}

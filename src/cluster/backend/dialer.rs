//! How connections to a replica set's members come about: TLS, and the account to log in with.

use std::io;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use mongodb::options::{ClientOptions, ServerAddress, Tls, TlsOptions};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use super::tcp;
use crate::cluster::auth::Account;
use crate::core::error::{Code, Error, Result};
use crate::support::socket::Socket;
use crate::support::tls;

pub struct Dialer {
    pub account: Option<Account>,
    files: Option<TlsOptions>,
    pub(super) tls: ArcSwapOption<ClientConfig>,
}

impl Dialer {
    pub fn new(options: &ClientOptions) -> Result<Dialer> {
        let account =
            options.credential.as_ref().map(|given| Account::new(given, options.default_database.as_deref()));
        let files = if let Some(Tls::Enabled(files)) = &options.tls { Some(files.clone()) } else { None };
        if files.as_ref().is_some_and(|files| files.allow_invalid_certificates == Some(true)) {
            return Err(Error::unsupported(
                "certificates are always checked; in place of tlsAllowInvalidCertificates or tlsInsecure, give tlsCAFile",
            ));
        }
        let dialer = Dialer { account: account.transpose()?, files, tls: ArcSwapOption::empty() };
        dialer.tls.store(dialer.read_files()?);
        Ok(dialer)
    }

    /// Builds the TLS configuration from its files. Returns `None` if TLS is off.
    pub(super) fn read_files(&self) -> Result<Option<Arc<ClientConfig>>> {
        let Some(files) = &self.files else { return Ok(None) };
        match tls::for_backends(files.cert_key_file_path.as_deref(), files.ca_file_path.as_deref()) {
            Ok(config) => Ok(Some(Arc::new(config))),
            Err(error) => Err(Error::new(Code::BAD_VALUE, format!("{error:#}"))),
        }
    }
}

/// Opens a socket. If either side rejects the other's certificate, the error's kind is `InvalidData`.
pub async fn dial(address: &str, tls: Option<Arc<ClientConfig>>) -> io::Result<Socket> {
    let stream = tcp::connect(address).await?;
    let Some(config) = tls else { return Ok(Socket::plain(stream)) };
    let Ok(ServerAddress::Tcp { host, .. }) = ServerAddress::parse(address) else {
        return Err(io::Error::other("TLS needs a host name or an IP address"));
    };
    let name = ServerName::try_from(host).map_err(io::Error::other)?;
    Ok(Socket::encrypted(TlsConnector::from(config).connect(name, stream).await?))
}

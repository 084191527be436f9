//! TLS configurations from PEM files, for both sides.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// With `authorities`, each client must show a certificate that one of them has signed.
pub fn for_clients(own: &Path, authorities: Option<&Path>) -> Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match authorities {
        Some(path) => builder.with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(roots(path)?.into(), provider()).build()?,
        ),
        None => builder.with_no_client_auth(),
    };
    builder.with_single_cert(certificates(own)?, key(own)?).with_context(|| unusable(own))
}

/// Without `authorities`, it trusts the same public authorities as the driver does.
pub fn for_backends(own: Option<&Path>, authorities: Option<&Path>) -> Result<ClientConfig> {
    let public = || Ok(RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() });
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(authorities.map_or_else(public, roots)?);
    match own {
        Some(own) => {
            builder.with_client_auth_cert(certificates(own)?, key(own)?).with_context(|| unusable(own))
        }
        None => Ok(builder.with_no_client_auth()),
    }
}

/// What to do about a failed handshake. It goes by the error's text, which is all that the driver keeps.
pub fn cure(error: &str) -> &'static str {
    if error.contains("CaUsedAsEndEntity") {
        "its certificate is marked as an authority's, which `openssl req -x509` does by default; make it again with \
         `-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:HOST`"
    } else if error.contains("not valid for name") {
        "its certificate must have that host among its alternative names, since the common name doesn't count; use \
         a name that it has, or make it again with `-addext subjectAltName=DNS:HOST` or `IP:ADDRESS`"
    } else if error.contains("UnknownIssuer") {
        "its certificate isn't signed by a trusted authority; name that authority's certificate in tlsCAFile"
    } else {
        "check tlsCAFile, tlsCertificateKeyFile and the host's name"
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn roots(path: &Path) -> Result<RootCertStore> {
    let mut store = RootCertStore::empty();
    for certificate in certificates(path)? {
        store.add(certificate).with_context(|| unusable(path))?;
    }
    Ok(store)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(path)?).collect();
    let found = found.with_context(|| unusable(path))?;
    ensure!(
        !found.is_empty(),
        "{} holds no certificate; it must be PEM, with BEGIN CERTIFICATE",
        path.display()
    );
    Ok(found)
}

/// Reads a private key. The parser's own error is dropped, since it may quote the file.
fn key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(&read(path)?).ok().with_context(|| {
        format!("{} holds no private key; add it to that file, as PEM and without a password", path.display())
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).with_context(|| format!("can't read {}", path.display()))?;
    // The driver reads the same files, and after a byte order mark it would skip the first certificate.
    ensure!(
        !bytes.starts_with("\u{feff}".as_bytes()),
        "{} starts with a byte order mark; save it without one",
        path.display()
    );
    Ok(bytes)
}

fn unusable(path: &Path) -> String {
    format!("can't use {}", path.display())
}

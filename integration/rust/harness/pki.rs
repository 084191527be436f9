//! Certificates for one test.

use std::fs;
use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// An authority, with a folder for what it signs.
pub struct Pki {
    authority: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl Pki {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("authority {}", rand::random::<u32>()));
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let pki = Self { authority, folder: TempDir::new().unwrap() };
        fs::write(pki.authority(), pki.authority.pem()).unwrap();
        pki
    }

    pub fn authority(&self) -> PathBuf {
        self.folder.path().join("authority.pem")
    }

    /// A file with a certificate for this host, and its key.
    pub fn issue(&self, host: &str) -> PathBuf {
        let (key, path) = (KeyPair::generate().unwrap(), self.folder.path().join(format!("{host}.pem")));
        let certificate =
            CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &self.authority).unwrap();
        fs::write(&path, certificate.pem() + &key.serialize_pem()).unwrap();
        path
    }
}

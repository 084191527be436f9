//! The proxy's own account on the replica sets.

use mongodb::options::{AuthMechanism, Credential};
use tokio::sync::Mutex;

use super::scram::{Keys, Mechanism, Salting};
use crate::core::error::{Code, Error, Result};

pub struct Account {
    pub name: String,
    pub database: String,
    /// The `authMechanism` in the URI, if it names one.
    pub mechanism: Option<Mechanism>,
    password: String,
    derived: Mutex<Option<Keys>>,
}

impl Account {
    /// `database` is the one in the URI's path.
    pub fn new(credential: &Credential, database: Option<&str>) -> Result<Account> {
        let mechanism = match &credential.mechanism {
            None => None,
            Some(AuthMechanism::ScramSha1) => Some(Mechanism::Sha1),
            Some(AuthMechanism::ScramSha256) => Some(Mechanism::Sha256),
            Some(other) => {
                return Err(Error::unsupported(format!(
                    "the proxy can't log in by {}; give it a user with a password, for SCRAM",
                    other.as_str()
                )));
            }
        };
        let (Some(name), Some(password)) = (credential.username.clone(), credential.password.clone()) else {
            let cure = "write the URI as mongodb://USER:PASSWORD@HOST, or set password_file";
            return Err(Error::new(Code::FAILED_TO_PARSE, format!("the account has no password; {cure}")));
        };
        let database = credential.source.as_deref().or(database).unwrap_or("admin").to_owned();
        Ok(Account { name, database, mechanism, password, derived: Mutex::default() })
    }

    pub fn is(&self, database: Option<&str>, name: Option<&str>) -> bool {
        (database, name) == (Some(&self.database), Some(&self.name))
    }

    /// Whether both are the same user with the same password, so that one's record can stand for the other's.
    pub fn is_same(&self, other: &Account) -> bool {
        (&self.database, &self.name, &self.password) == (&other.database, &other.name, &other.password)
    }

    pub async fn keys(&self, salting: Salting) -> Option<Keys> {
        let mut derived = self.derived.lock().await;
        if derived.as_ref().is_none_or(|keys| keys.salting != salting) {
            let (name, password) = (self.name.clone(), self.password.clone());
            *derived = tokio::task::spawn_blocking(move || salting.derive(&name, &password)).await.ok()?;
        }
        derived.clone()
    }
}

//! A client's command, with its row of the command table and its generic fields read in one pass.

mod declare;
pub mod generic;
mod privilege;
mod spec;
mod table;
#[cfg(test)]
mod tests;

pub use privilege::{Privilege, Scope};
pub use spec::{CommandRoute, ConfigUse, Retry, Spec, TransactionRole};
pub use table::CommandId;

use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::{Builder, Doc, DocBuf, Message, Sequence, Value};

#[derive(Clone, Copy)]
pub struct Command<'a> {
    pub id: CommandId,
    /// The name as the client spelled it, for messages and logs. Dispatch on `id` instead.
    pub name: &'a str,
    /// The value of the first field: most often the collection.
    pub subject: Value<'a>,
    pub database: &'a str,
    pub body: Doc<'a>,
    pub sequences: &'a [Sequence],
    pub lsid: Option<Doc<'a>>,
    pub txn_number: Option<i64>,
    pub in_transaction: bool,
    pub starts_transaction: bool,
    pub read_concern: Option<Doc<'a>>,
    pub write_concern: Option<Doc<'a>>,
    pub read_preference: Option<Doc<'a>>,
    pub max_time_ms: Option<i64>,
    pub cluster_time: Option<Doc<'a>>,
}

impl<'a> Command<'a> {
    pub fn parse(message: &'a Message) -> Result<Self> {
        let body = message.body.doc();
        let first = body.first().ok_or_else(|| Error::new(Code::FAILED_TO_PARSE, "the command is empty"))?;
        let name = str::from_utf8(first.name).unwrap_or("\u{FFFD}");
        let mut command = Command {
            id: CommandId::of(name),
            name,
            subject: first.value,
            database: "",
            body,
            sequences: &message.sequences,
            lsid: None,
            txn_number: None,
            in_transaction: false,
            starts_transaction: false,
            read_concern: None,
            write_concern: None,
            read_preference: None,
            max_time_ms: None,
            cluster_time: None,
        };
        for field in body {
            let value = field.value;
            let mistyped = || mistyped(&String::from_utf8_lossy(field.name));
            let is_new = match field.name {
                b"$db" => {
                    std::mem::replace(&mut command.database, value.as_str().ok_or_else(mistyped)?).is_empty()
                }
                b"lsid" => command.lsid.replace(value.as_doc().ok_or_else(mistyped)?).is_none(),
                b"txnNumber" => command.txn_number.replace(value.as_int().ok_or_else(mistyped)?).is_none(),
                b"autocommit" => !std::mem::replace(&mut command.in_transaction, true),
                b"startTransaction" => !std::mem::replace(&mut command.starts_transaction, true),
                b"readConcern" => {
                    command.read_concern.replace(value.as_doc().ok_or_else(mistyped)?).is_none()
                }
                b"writeConcern" => {
                    command.write_concern.replace(value.as_doc().ok_or_else(mistyped)?).is_none()
                }
                b"$readPreference" => {
                    command.read_preference.replace(value.as_doc().ok_or_else(mistyped)?).is_none()
                }
                b"$clusterTime" => {
                    command.cluster_time = value.as_doc();
                    true
                }
                b"maxTimeMS" => {
                    // A value that is out of range is left for the shard to report.
                    command.max_time_ms = value.as_int().filter(|ms| (1..=i32::MAX.into()).contains(ms));
                    true
                }
                _ => true,
            };
            if !is_new {
                let name = String::from_utf8_lossy(field.name);
                return Err(Error::new(
                    Code::FAILED_TO_PARSE,
                    format!("the command has the field '{name}' twice"),
                ));
            }
        }
        if command.database.is_empty() {
            return Err(Error::new(Code(40571, "Location40571"), "the command names no database; add $db"));
        }
        Namespace::check_database(command.database)?;
        Ok(command)
    }

    pub fn spec(&self) -> &'static Spec {
        self.id.spec()
    }

    /// The collection that the command names.
    pub fn namespace(&self) -> Option<Namespace> {
        Some(Namespace::new(self.database, self.subject.as_str()?))
    }

    pub fn session(&self) -> Option<bson::Uuid> {
        self.lsid?.get("id")?.as_uuid()
    }

    pub fn continues_transaction(&self) -> bool {
        self.in_transaction && !self.starts_transaction
    }

    pub fn is_retryable_write(&self) -> bool {
        self.txn_number.is_some() && !self.in_transaction
    }

    /// Whether the command may use only what is in the Stable API.
    pub fn is_strict(&self) -> bool {
        self.body.flag("apiStrict")
    }

    pub fn read_level(&self) -> Option<&'a str> {
        self.read_concern?.str("level")
    }

    /// The documents of an array field, whether it came in the body or as a sequence.
    pub fn documents(&self, name: &str) -> Result<Vec<Doc<'a>>> {
        if let Some(sequence) = self.sequences.iter().find(|sequence| sequence.name == name) {
            return Ok(sequence.docs().collect());
        }
        let missing =
            || Error::new(Code(40414, "IDLFailedToParse"), format!("{} needs the field '{name}'", self.name));
        let array = self.body.get(name).ok_or_else(missing)?.as_array();
        array.and_then(|array| array.values().map(Value::as_doc).collect()).ok_or_else(|| mistyped(name))
    }

    /// Starts a command of the proxy's own in the same session, database and transaction. The new
    /// command is never a retryable write.
    pub fn derive(&self, fields: DocBuf) -> Builder {
        let mut builder = fields.doc().without(&[]);
        let is_copied = |field: &[u8]| generic::ENVELOPE.iter().any(|name| name.as_bytes() == field);
        let envelope = self.body.iter().filter(|field| is_copied(field.name));
        builder.extend(envelope.filter(|field| self.in_transaction || field.name != b"txnNumber"));
        builder
    }
}

#[cold]
pub fn mistyped(field: &str) -> Error {
    Error::new(Code::TYPE_MISMATCH, format!("the field '{field}' has the wrong type"))
}

/// The write concern for every write that the proxy must not lose in a failover.
pub fn majority() -> DocBuf {
    raw! { "w" => "majority" }
}

//! One generated case, and what a replica set leaves open about its outcome.

use std::fmt;

use bson::{Bson, Document};

#[derive(Clone, Default)]
pub struct Case {
    pub kind: &'static str,
    pub steps: Vec<Step>,
    pub session: Session,
    /// The collections that it may change.
    pub writes: Vec<&'static str>,
    pub freedom: Freedom,
    /// mongod has no fixed place for the fields that an upsert takes from its filter, nor for a field
    /// that one stage removes and another sets again. It promises none for those that `$merge` adds.
    pub any_field_order: bool,
    /// It may cross a stated limit: a key that leaves its shard or is an array, or a moving `_id` that is reused.
    pub near_limit: bool,
    /// Whether the shards of its transaction, but for the first, lose their parts during the commit.
    pub loses_parts: bool,
}

#[derive(Clone)]
pub struct Step {
    pub command: Document,
    pub order: Order,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Session {
    #[default]
    None,
    /// Every step carries the same transaction number, so a repeated step is a retry.
    Retryable,
    Committed,
    Aborted,
}

/// How far a cursor's documents are fixed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Total,
    Any,
    /// A find whose sort, if it has one, leaves ties, which its skip and limit may cut through.
    Ties,
    /// A pipeline whose last stage takes any few of its input.
    Subset,
}

/// What the server may choose in a write of one statement.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Freedom {
    #[default]
    None,
    WhichDocument,
    /// A multi-update that fails on some document has changed any of the others.
    WhereItFails,
}

impl Case {
    pub fn is_transaction(&self) -> bool {
        matches!(self.session, Session::Committed | Session::Aborted)
    }
}

impl Step {
    pub fn name(&self) -> &str {
        self.command.keys().next().unwrap()
    }

    pub fn collection(&self) -> &str {
        self.command.get_str(self.name()).unwrap_or_default()
    }

    /// The part of a one-statement write that holds its filter, and the filter's name there.
    pub fn statement(&mut self) -> (&mut Document, &'static str) {
        let list = match self.name() {
            "update" => "updates",
            "delete" => "deletes",
            _ => return (&mut self.command, "query"),
        };
        (self.command.get_array_mut(list).unwrap()[0].as_document_mut().unwrap(), "q")
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            out,
            "  session: {:?}{}",
            self.session,
            if self.loses_parts { ", losing its parts" } else { "" }
        )?;
        self.steps.iter().try_for_each(|step| {
            writeln!(out, "  command ({:?} order): {}", step.order, show(&step.command.clone().into()))
        })
    }
}

/// As mongosh reads it, so that types show and a report can be pasted.
pub fn show(value: &Bson) -> String {
    let join = |parts: Vec<String>| parts.join(", ");
    match value {
        Bson::Document(fields) => {
            format!("{{{}}}", join(fields.iter().map(|(name, v)| format!("{name:?}: {}", show(v))).collect()))
        }
        Bson::Array(items) => format!("[{}]", join(items.iter().map(show).collect())),
        Bson::Int64(number) => format!("Long(\"{number}\")"),
        Bson::Double(number) => format!("Double({number:?})"),
        Bson::Decimal128(number) => format!("Decimal128(\"{number}\")"),
        Bson::DateTime(date) => format!("new Date({})", date.timestamp_millis()),
        Bson::MinKey | Bson::MaxKey => format!("{value}()"),
        Bson::String(text) => format!("{text:?}"),
        other => other.to_string(),
    }
}

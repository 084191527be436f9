//! What a step of a check reports.

use crate::core::routing::Namespace;
use crate::core::shell;
use crate::core::wire::{DocBuf, List};

#[derive(Default)]
pub struct Report {
    pub findings: Vec<Finding>,
    /// What could be neither confirmed nor dismissed.
    pub unchecked: Vec<DocBuf>,
    /// What a repair has done, or would do.
    pub repairs: Vec<DocBuf>,
}

#[derive(Clone, PartialEq)]
pub struct Finding {
    /// One of the names in `docs/troubleshooting.md`.
    pub kind: &'static str,
    pub namespace: Namespace,
    pub shards: Vec<String>,
    pub problem: String,
    pub advice: String,
    /// Lines for a mongosh that is connected to a proxy. Each can stand alone, and loses no document.
    pub commands: Vec<String>,
}

/// The command that repairs a namespace, quoted for use in a message.
pub fn repair_command(namespace: &Namespace) -> String {
    format!("`shardgate check --repair {}`", shell::argument(namespace.as_str()))
}

impl Report {
    pub fn give_up(&mut self, namespace: &Namespace, what: &str) {
        let reason = format!(
            "{what} may be at fault, but DDL or moves kept changing the collection; check again when they have ended"
        );
        self.unchecked.push(raw! { "ns" => namespace.as_str(), "reason" => reason });
    }
}

impl Finding {
    pub fn to_doc(&self) -> DocBuf {
        raw! {
            "kind" => self.kind,
            "ns" => self.namespace.as_str(),
            "shards" => self.shards.iter().collect::<List>(),
            "problem" => &self.problem,
            "advice" => &self.advice,
            "commands" => self.commands.iter().collect::<List>(),
        }
    }
}

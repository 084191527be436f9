//! Picks the member that a request goes to.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rand::seq::IndexedRandom;

use super::Server;
use super::topology::Member;
use crate::core::error::{Code, Error, Result};
use crate::core::wire::{Doc, DocBuf};

/// A member whose round trip is within this of the fastest one's counts as equally near.
const LATENCY_WINDOW: Duration = Duration::from_millis(15);

#[derive(Clone, Debug)]
pub struct ReadPreference {
    mode: Mode,
    /// The client's whole document, which may have `tags` and `maxStalenessSeconds`.
    spec: Option<DocBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Primary,
    PrimaryPreferred,
    Secondary,
    SecondaryPreferred,
    Nearest,
}

impl ReadPreference {
    pub const PRIMARY: &ReadPreference = &ReadPreference { mode: Mode::Primary, spec: None };

    pub fn parse(spec: Option<Doc>) -> Result<Self> {
        let Some(spec) = spec else { return Ok(Self::PRIMARY.clone()) };
        let mode = match spec.str("mode") {
            Some("primary") => Mode::Primary,
            Some("primaryPreferred") => Mode::PrimaryPreferred,
            Some("secondary") => Mode::Secondary,
            Some("secondaryPreferred") => Mode::SecondaryPreferred,
            Some("nearest") => Mode::Nearest,
            _ => {
                return Err(Error::new(
                    Code::FAILED_TO_PARSE,
                    format!("the read preference {spec:?} has no known mode"),
                ));
            }
        };
        Ok(ReadPreference { mode, spec: Some(spec.to_buf()) })
    }

    pub fn is_primary(&self) -> bool {
        self.mode == Mode::Primary
    }

    pub(super) fn choose(&self, members: &[Member]) -> Option<Arc<Server>> {
        let primary = members.iter().find(|member| member.is_primary);
        let chosen = match self.mode {
            Mode::Primary => primary,
            Mode::PrimaryPreferred => primary.or_else(|| self.nearest(members, false)),
            Mode::Secondary => self.nearest(members, false),
            Mode::SecondaryPreferred => self.nearest(members, false).or(primary),
            Mode::Nearest => self.nearest(members, true),
        };
        chosen.map(|member| member.server.clone())
    }

    fn nearest<'a>(&self, members: &'a [Member], with_primary: bool) -> Option<&'a Member> {
        let spec = self.spec.as_ref().map_or(Doc::EMPTY, DocBuf::doc);
        let staleness_max_ms = spec.int("maxStalenessSeconds").filter(|&seconds| seconds > 0);
        let staleness_max_ms = staleness_max_ms.map_or(i64::MAX, |seconds| seconds.saturating_mul(1000));
        let latest = members.iter().map(|member| member.server.last_write_ms()).max()?;
        let eligible = members.iter().filter(|member| {
            if member.is_primary {
                with_primary
            } else {
                latest - member.server.last_write_ms() <= staleness_max_ms
            }
        });
        let tagged = |tags: Doc| -> Vec<&Member> {
            eligible.clone().filter(|member| has_tags(member, tags)).collect()
        };
        let mut suitable = match spec.array("tags") {
            sets if sets.is_empty() => tagged(Doc::EMPTY),
            sets => sets.docs().map(tagged).find(|found| !found.is_empty())?,
        };
        let fastest = suitable.iter().map(|member| member.round_trip).min()?;
        suitable.retain(|member| member.round_trip <= fastest + LATENCY_WINDOW);
        suitable.choose(&mut rand::rng()).copied()
    }
}

fn has_tags(member: &Member, tags: Doc) -> bool {
    tags.iter().all(|tag| {
        let own = member.tags.get(&*String::from_utf8_lossy(tag.name));
        own.is_some_and(|own| Some(own.as_str()) == tag.value.as_str())
    })
}

impl fmt::Display for ReadPreference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.spec {
            Some(spec) => write!(f, "{spec:?}"),
            None => f.write_str("primary"),
        }
    }
}

//! What happened in a run, one JSON object a line. The checks read nothing else.

use std::fs::File;
use std::io::{BufRead, BufReader, LineWriter, Write as _};
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// Microseconds since the run began.
pub type Time = u64;
pub const SECOND: Time = 1_000_000;

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Write(Write),
    Read(Read),
    Claim(Claim),
    Move(Move),
    Fault(Fault),
    Migration(Migration),
    Stored(Stored),
    Ledger(Ledger),
    /// What went wrong outside any operation, such as a proxy's panic.
    Trouble(String),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Span {
    pub start: Time,
    pub end: Time,
}

/// It adds its `id` to the list in each of its documents.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write {
    pub id: i64,
    pub kind: WriteKind,
    /// The proxy, unless the driver could choose.
    pub via: Option<usize>,
    pub span: Span,
    pub documents: Vec<i64>,
    /// What it adds to the balances of its first documents.
    pub credits: Vec<i64>,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WriteKind {
    Load,
    Insert,
    IncrementByKey,
    IncrementById,
    UpdateMany,
    /// Changes two documents of one shard.
    Transaction,
    /// A transaction that moves money between accounts on any shards, and inserts into the outbox.
    Transfer,
    /// A plain update of the fields that transfers change.
    Deposit,
    /// A plain update of an account's notes, which no transfer changes.
    Note,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// With the number of documents that the reply says were changed.
    Acknowledged(u64),
    Failed(String),
    Unknown(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Read {
    pub kind: ReadKind,
    pub level: Level,
    pub via: Option<usize>,
    pub span: Span,
    /// The `_id`s that its filter matches, whether or not they exist.
    pub documents: Range<i64>,
    pub answer: Answer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ReadKind {
    PointRead,
    Count,
    Scan,
    Audit(Auditor),
}

/// How all accounts are read at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Auditor {
    SnapshotSession,
    SnapshotTransaction,
    /// A transaction without a read concern, which promises one moment only if it commits.
    DefaultTransaction,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Level {
    /// On primaries: up to date, but may see a write that a failover then rolls back.
    Local,
    /// A majority read in a causal session, on primaries or secondaries: up to date, and lasting.
    Causal,
    /// A majority read on secondaries: lasting, but may be behind.
    Lagging,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Documents(Vec<Version>),
    Count(u64),
    /// With the sum of their balances.
    Accounts(Vec<Version>, i64),
    Error(String),
}

/// A document's `_id`, the number of writes that it has had, and the sum of their ids.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Version(pub i64, pub usize, pub i64);

/// One attempt at taking a name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Claim {
    pub name: i64,
    pub write: i64,
    pub is_refused: bool,
    /// From the acknowledgement of its insert until it began to give the name up.
    pub held: Option<Span>,
    /// How many changes of its document's key were acknowledged.
    pub hops: usize,
    pub surprise: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move {
    pub span: Span,
    pub error: Option<String>,
}

/// Its span ends when the fault has been mended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    /// The number of the proxy or the shard.
    pub target: usize,
    pub span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FaultKind {
    KillProxy,
    PauseProxy,
    StepDown,
    KillPrimary,
    CutClients,
    CutShard,
    DelayToProxy,
    DelayToShard,
}

/// A chunk changed its owner, as the catalog's changelog has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Migration {
    pub namespace: String,
    pub time: Time,
}

/// A document as one shard has it at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub version: Version,
    pub writes: Vec<i64>,
    pub balance: i64,
    pub shard: String,
    pub owner: String,
}

/// The `_id`s of the records of commits that a shard has at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ledger {
    pub shard: String,
    pub records: Vec<String>,
}

#[derive(Debug, Default)]
pub struct History {
    pub writes: Vec<Write>,
    pub reads: Vec<Read>,
    pub claims: Vec<Claim>,
    pub moves: Vec<Move>,
    pub faults: Vec<Fault>,
    pub migrations: Vec<Migration>,
    pub stored: Vec<Stored>,
    pub ledgers: Vec<Ledger>,
    pub troubles: Vec<String>,
}

pub struct Recorder {
    file: Mutex<LineWriter<File>>,
    began: (Instant, SystemTime),
}

impl Span {
    pub fn overlaps(self, other: Span) -> bool {
        self.start <= other.end && other.start <= self.end
    }
}

impl Write {
    pub fn acknowledged_at(&self) -> Option<Time> {
        matches!(self.outcome, Outcome::Acknowledged(_)).then_some(self.span.end)
    }
}

impl WriteKind {
    pub fn is_transaction(self) -> bool {
        matches!(self, Self::Transaction | Self::Transfer)
    }
}

impl Answer {
    pub fn versions(&self) -> Option<&[Version]> {
        match self {
            Self::Documents(seen) | Self::Accounts(seen, _) => Some(seen),
            Self::Count(_) | Self::Error(_) => None,
        }
    }
}

impl Ledger {
    /// A shard keeps this record from the first commit on several shards in which it takes part.
    const SWITCH: &str = "switch";

    pub fn is_used(&self) -> bool {
        self.records.iter().any(|id| id == Self::SWITCH)
    }

    /// The records that must go once their commits have ended.
    pub fn pending(&self) -> Vec<&String> {
        self.records.iter().filter(|id| *id != Self::SWITCH && !id.ends_with(".overwrite")).collect()
    }
}

impl FaultKind {
    pub fn silences_a_proxy(self) -> bool {
        matches!(self, Self::KillProxy | Self::PauseProxy)
    }
}

impl History {
    pub fn load(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("can't read {}", path.display()))?;
        let mut history = Self::default();
        for (number, line) in (1..).zip(BufReader::new(file).lines()) {
            let event = serde_json::from_str(&line?);
            match event.with_context(|| format!("line {number} of {} is not an event", path.display()))? {
                Event::Write(write) => history.writes.push(write),
                Event::Read(read) => history.reads.push(read),
                Event::Claim(claim) => history.claims.push(claim),
                Event::Move(moved) => history.moves.push(moved),
                Event::Fault(fault) => history.faults.push(fault),
                Event::Migration(migration) => history.migrations.push(migration),
                Event::Stored(stored) => history.stored.push(stored),
                Event::Ledger(ledger) => history.ledgers.push(ledger),
                Event::Trouble(trouble) => history.troubles.push(trouble),
            }
        }
        Ok(history)
    }
}

impl Recorder {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).with_context(|| format!("can't write {}", path.display()))?;
        Ok(Self { file: Mutex::new(LineWriter::new(file)), began: (Instant::now(), SystemTime::now()) })
    }

    pub fn now(&self) -> Time {
        self.began.0.elapsed().as_micros() as Time
    }

    pub fn since(&self, start: Time) -> Span {
        Span { start, end: self.now() }
    }

    pub fn time_of(&self, date: bson::DateTime) -> Time {
        date.to_system_time().duration_since(self.began.1).unwrap_or_default().as_micros() as Time
    }

    pub fn record(&self, event: Event) -> Result<()> {
        let line = serde_json::to_string(&event)?;
        writeln!(self.file.lock().expect("no writer panics"), "{line}").context("can't write the history")
    }
}

pub fn seconds(time: Time) -> f64 {
    time as f64 / SECOND as f64
}

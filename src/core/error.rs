//! The one error type, for a shard's errors and the proxy's own, and its form on the wire.

use std::fmt;

use crate::core::wire::{Builder, Doc, DocBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

const OVERLOADED: &str = "SystemOverloadedError";
/// The label which tells a driver that any command may be sent again, since it didn't run.
pub const RETRYABLE: &str = "RetryableError";

/// MongoDB's number and name for a kind of error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub i32, pub &'static str);

impl Code {
    /// A shortcut can't be sure of the result for these documents. The proxy takes another way, so no client sees this.
    pub const DECLINED: Code = Code(-1, "Declined");
    pub const INTERNAL: Code = Code(1, "InternalError");
    pub const BAD_VALUE: Code = Code(2, "BadValue");
    pub const HOST_UNREACHABLE: Code = Code(6, "HostUnreachable");
    pub const FAILED_TO_PARSE: Code = Code(9, "FailedToParse");
    pub const UNAUTHORIZED: Code = Code(13, "Unauthorized");
    pub const TYPE_MISMATCH: Code = Code(14, "TypeMismatch");
    pub const INVALID_LENGTH: Code = Code(16, "InvalidLength");
    pub const AUTHENTICATION_FAILED: Code = Code(18, "AuthenticationFailed");
    pub const ILLEGAL_OPERATION: Code = Code(20, "IllegalOperation");
    pub const INVALID_BSON: Code = Code(22, "InvalidBSON");
    pub const ALREADY_INITIALIZED: Code = Code(23, "AlreadyInitialized");
    pub const NAMESPACE_NOT_FOUND: Code = Code(26, "NamespaceNotFound");
    pub const INDEX_NOT_FOUND: Code = Code(27, "IndexNotFound");
    pub const CURSOR_NOT_FOUND: Code = Code(43, "CursorNotFound");
    pub const NAMESPACE_EXISTS: Code = Code(48, "NamespaceExists");
    pub const MAX_TIME_EXPIRED: Code = Code(50, "MaxTimeMSExpired");
    pub const NOT_SINGLE_VALUE: Code = Code(54, "NotSingleValueField");
    pub const COMMAND_NOT_FOUND: Code = Code(59, "CommandNotFound");
    pub const SHARD_KEY_NOT_FOUND: Code = Code(61, "ShardKeyNotFound");
    pub const CANNOT_CREATE_INDEX: Code = Code(67, "CannotCreateIndex");
    pub const SHARD_NOT_FOUND: Code = Code(70, "ShardNotFound");
    pub const INVALID_OPTIONS: Code = Code(72, "InvalidOptions");
    pub const INVALID_NAMESPACE: Code = Code(73, "InvalidNamespace");
    pub const INDEX_OPTIONS_CONFLICT: Code = Code(85, "IndexOptionsConflict");
    pub const INDEX_KEY_CONFLICT: Code = Code(86, "IndexKeySpecsConflict");
    pub const CANNOT_SPLIT: Code = Code(87, "CannotSplit");
    pub const SHUTTING_DOWN: Code = Code(91, "ShutdownInProgress");
    pub const OPERATION_FAILED: Code = Code(96, "OperationFailed");
    pub const WRITE_CONFLICT: Code = Code(112, "WriteConflict");
    pub const NOT_SUPPORTED: Code = Code(115, "CommandNotSupported");
    pub const CONFLICTING_OPERATION: Code = Code(117, "ConflictingOperationInProgress");
    pub const NOT_SHARDED: Code = Code(118, "NamespaceNotSharded");
    pub const NO_SUCH_MEMBER: Code = Code(133, "FailedToSatisfyReadPreference");
    pub const OUT_OF_MEMORY: Code = Code(146, "ExceededMemoryLimit");
    pub const NOT_SUPPORTED_ON_VIEW: Code = Code(166, "CommandNotSupportedOnView");
    pub const PLAN_KILLED: Code = Code(175, "QueryPlanKilled");
    pub const INCOMPLETE_HISTORY: Code = Code(217, "IncompleteTransactionHistory");
    pub const TRANSACTION_TOO_OLD: Code = Code(225, "TransactionTooOld");
    pub const WOULD_CHANGE_SHARD: Code = Code(283, "WouldChangeOwningShard");
    pub const CLOCK_SKEW: Code = Code(205, "ClusterTimeFailsRateLimiter");
    pub const SNAPSHOT_UNAVAILABLE: Code = Code(246, "SnapshotUnavailable");
    pub const CURSOR_KILLED: Code = Code(237, "CursorKilled");
    pub const SNAPSHOT_TOO_OLD: Code = Code(239, "SnapshotTooOld");
    pub const NO_SUCH_TRANSACTION: Code = Code(251, "NoSuchTransaction");
    pub const TRANSACTION_COMMITTED: Code = Code(256, "TransactionCommitted");
    pub const TRANSACTION_TOO_BIG: Code = Code(257, "TransactionTooLarge");
    pub const INVALID_RESUME_TOKEN: Code = Code(260, "InvalidResumeToken");
    pub const EXCEEDED_TIME_LIMIT: Code = Code(262, "ExceededTimeLimit");
    pub const NOT_IN_TRANSACTION: Code = Code(263, "OperationNotSupportedInTransaction");
    pub const CHANGE_STREAM_FATAL: Code = Code(280, "ChangeStreamFatalError");
    pub const HISTORY_LOST: Code = Code(286, "ChangeStreamHistoryLost");
    pub const CURSOR_IN_USE: Code = Code(292, "CursorInUse");
    pub const API_STRICT: Code = Code(323, "APIStrictError");
    pub const NO_SUCH_MECHANISM: Code = Code(334, "MechanismUnavailable");
    pub const NO_RESHARDING: Code = Code(339, "NoSuchReshardCollection");
    pub const ABORTED: Code = Code(341, "ReshardCollectionAborted");
    pub const UNSUPPORTED_OP_QUERY: Code = Code(352, "UnsupportedOpQueryCommand");
    pub const LOAD_BALANCER_MISMATCH: Code = Code(354, "LoadBalancerSupportMismatch");
    pub const UUID_MISMATCH: Code = Code(361, "CollectionUUIDMismatch");
    pub const CANNOT_DROP_KEY_INDEX: Code = Code(370, "CannotDropShardKeyIndex");
    pub const TRANSACTION_TOO_LARGE: Code = Code(388, "TransactionTooLargeForCache");
    pub const TOO_LARGE: Code = Code(10334, "BSONObjectTooLarge");
    pub const DUPLICATE_KEY: Code = Code(11000, "DuplicateKey");
    pub const INTERRUPTED: Code = Code(11601, "Interrupted");
    pub const INDEX_BUILD_RUNNING: Code = Code(12587, "BackgroundOperationInProgressForNamespace");
    pub const STALE_ROUTING: Code = Code(13388, "StaleConfig");
}

#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    code: Code,
    message: String,
    /// A shard's own reply, which reaches the client as it is.
    reply: Option<DocBuf>,
}

impl Error {
    // Keeps the code that builds messages out of the way of the code that every request runs.
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Error(Box::new(Details { code, message: message.into(), reply: None }))
    }

    /// Refuses a request that the proxy can't answer exactly. The message names the cause and the cure.
    #[cold]
    pub fn unsupported(message: impl Into<String>) -> Self {
        Error::new(Code::NOT_SUPPORTED, message)
    }

    #[cold]
    pub fn internal(message: impl fmt::Display) -> Self {
        Error::new(Code::INTERNAL, message.to_string())
    }

    /// Wraps a shard's failed reply, or one of a reply's write errors.
    #[cold]
    pub fn from_shard(reply: DocBuf) -> Self {
        let code = Code(reply.doc().int("code").unwrap_or(8) as i32, "");
        let text = reply.doc().get("errmsg").and_then(|value| value.as_text()).unwrap_or_default();
        let message = String::from_utf8_lossy(text).into_owned();
        Error(Box::new(Details { code, message, reply: Some(reply) }))
    }

    pub fn is(&self, code: Code) -> bool {
        self.0.code.0 == code.0
    }

    pub fn declined() -> Self {
        Error::new(Code::DECLINED, "a shortcut has declined")
    }

    pub fn is_from_shard(&self) -> bool {
        self.0.reply.is_some()
    }

    /// Whether the same request may succeed later: a failover, a lost connection, a full pool.
    pub fn is_transient(&self) -> bool {
        is_state_change(self.0.code.0.into())
            || matches!(self.0.code.0, 6 | 7 | 89 | 133 | 134 | 262 | 462 | 9001)
            || self.has_label("TransientTransactionError")
            || self.has_label(OVERLOADED)
    }

    /// Whether other work has got in a transaction's way, so that the transaction may succeed from its start.
    pub fn is_conflict(&self) -> bool {
        [Code::WRITE_CONFLICT, Code::NO_SUCH_TRANSACTION, Code::SNAPSHOT_UNAVAILABLE]
            .iter()
            .any(|code| self.is(*code))
    }

    /// Whether an overloaded shard turned the request away without running it.
    pub fn is_shed(&self) -> bool {
        self.0.reply.as_ref().is_some_and(|reply| is_shed(reply.doc()))
    }

    /// Whether this error leaves it unknown which statements of a batch succeeded. A shard finds its reply
    /// too large only after the statements have run.
    pub(crate) fn hides_outcomes_of(&self, statements: usize) -> bool {
        statements > 1 && self.is(Code::TOO_LARGE)
    }

    /// The position of the statement that failed, if this is one of a reply's write errors.
    pub fn statement(&self) -> Option<usize> {
        self.0.reply.as_ref()?.doc().int("index")?.try_into().ok()
    }

    fn has_label(&self, label: &str) -> bool {
        self.0.reply.as_ref().is_some_and(|reply| has_label(reply.doc(), label))
    }

    /// Drops the labels from the error of one of the proxy's own commands, since they would mislead the
    /// client.
    pub fn without_labels(mut self) -> Self {
        self.0.reply = self.0.reply.map(|reply| reply.doc().without(&["errorLabels"]).finish());
        self
    }

    #[cold]
    pub fn to_reply(&self) -> DocBuf {
        match &self.0.reply {
            Some(reply) if reply.doc().has("ok") => reply.clone(),
            _ => self.add_fields(Builder::new().put("ok", 0.0), &["index"]),
        }
    }

    /// Formats the error as an entry of `writeErrors`.
    pub fn to_write_error(&self, index: usize) -> DocBuf {
        let left_out =
            ["index", "ok", "codeName", "errorLabels", "topologyVersion", "$clusterTime", "operationTime"];
        self.add_fields(Builder::new().put("index", index as i32), &left_out)
    }

    fn add_fields(&self, builder: &mut Builder, left_out: &[&str]) -> DocBuf {
        let Details { code, message, reply } = &*self.0;
        let fields = reply
            .clone()
            .unwrap_or_else(|| raw! { "errmsg" => message, "code" => code.0, "codeName" => code.1 });
        builder.extend(fields.doc().without(left_out).finish().doc()).finish()
    }
}

/// Whether a member says by this code that it is not the primary, is recovering or is shutting down.
pub fn is_state_change(code: i64) -> bool {
    matches!(code, 91 | 189 | 10107 | 11600 | 11602 | 13435 | 13436)
}

pub fn has_label(reply: Doc, label: &str) -> bool {
    reply.array("errorLabels").values().any(|value| value.as_str() == Some(label))
}

/// Whether this is the reply of an overloaded server to a request that it didn't run.
pub fn is_shed(reply: Doc) -> bool {
    has_label(reply, RETRYABLE) && has_label(reply, OVERLOADED) && !reply.flag("ok")
}

/// A reply with `ok: 0` becomes an error.
pub fn succeeded(reply: DocBuf) -> Result<DocBuf> {
    if reply.doc().flag("ok") { Ok(reply) } else { Err(Error::from_shard(reply)) }
}

/// Like [`succeeded`], and a write error or a write concern error fails too.
pub fn fully_succeeded(reply: DocBuf) -> Result<DocBuf> {
    let reply = succeeded(reply)?;
    let error = reply.doc().array("writeErrors").docs().next().or(reply.doc().doc("writeConcernError"));
    error.map(Doc::to_buf).map_or(Ok(reply), |error| Err(Error::from_shard(error)))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error {}: {}", self.0.code.0, self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<bson::error::Error> for Error {
    fn from(error: bson::error::Error) -> Self {
        Error::new(Code::INVALID_BSON, error.to_string())
    }
}

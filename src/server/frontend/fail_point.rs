//! The fail points with which drivers' and applications' tests make a router misbehave.
//!
//! They can't be left to the shards: each would keep its own count, spend it on the proxy's own reads, close our
//! connection rather than the client's, and seem to us to have stepped down.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::cluster::context::Cluster;
use crate::core::command::{Command, CommandId, TransactionRole, mistyped};
use crate::core::error::{Code, Error, Result, is_state_change};
use crate::core::wire::{Doc, DocBuf, Value, kind};

/// Drivers' tests look for the `codeName` of these errors. Any other injected code goes without one.
const NAMED: [Code; 4] =
    [Code::MAX_TIME_EXPIRED, Code::WRITE_CONFLICT, Code::NO_SUCH_TRANSACTION, Code::INTERRUPTED];

const ON_COMMAND: &str = "failCommand";
const ON_GET_MORE: &str = "failGetMoreAfterCursorCheckout";

#[derive(Default)]
pub struct FailPoints {
    on_command: FailPoint,
    on_get_more: FailPoint,
}

#[derive(Default)]
struct FailPoint {
    /// While the fail point is off, a request reads only this flag and takes no lock.
    is_on: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    data: DocBuf,
    to_skip: u64,
    to_fail: u64,
    failed: i64,
}

/// The failure to inject into one command, as the fail point's `data` describes it.
pub struct Failure(DocBuf);

pub fn is_for_fail_point(command: &Command) -> bool {
    command.id == CommandId::ConfigureFailPoint
        && matches!(command.subject.as_str(), Some(ON_COMMAND | ON_GET_MORE))
}

impl FailPoints {
    /// A fail point can be set only if the oldest shard was started with `enableTestCommands`.
    pub async fn configure(&self, cluster: &Cluster, command: &Command<'_>) -> Result<DocBuf> {
        let ask = raw! { "getParameter" => 1, "enableTestCommands" => 1 };
        if !cluster.default_backend()?.run("admin", ask).await?.doc().flag("enableTestCommands") {
            let message = "configureFailPoint is only for tests; start the first shard with \
                           --setParameter enableTestCommands=1 to allow it";
            return Err(Error::new(Code::COMMAND_NOT_FOUND, message));
        }
        if command.database != "admin" {
            return Err(Error::new(Code::UNAUTHORIZED, "configureFailPoint runs only on the database admin"));
        }
        match command.subject.as_str() {
            Some(ON_GET_MORE) => self.on_get_more.set(as_fail_command(command.body).doc()),
            _ => self.on_command.set(command.body),
        }
    }

    pub fn failure_for(&self, command: &Command, application: Option<&str>) -> Option<Failure> {
        let failure_of = |point: &FailPoint| point.failure_for(command, application);
        failure_of(&self.on_command).or_else(|| failure_of(&self.on_get_more))
    }
}

impl FailPoint {
    fn set(&self, request: Doc) -> Result<DocBuf> {
        let (to_skip, to_fail) = parse_mode(request.get("mode").unwrap_or(Value::NULL))?;
        let data = request.doc("data").unwrap_or(Doc::EMPTY);
        if to_fail > 0 {
            check_data(data)?;
        }
        let mut state = self.state.lock();
        *state = State { data: data.to_buf(), to_skip, to_fail, failed: state.failed };
        self.is_on.store(to_fail > 0, Relaxed);
        Ok(raw! { "count" => state.failed, "ok" => 1.0 })
    }

    fn failure_for(&self, command: &Command, application: Option<&str>) -> Option<Failure> {
        if !self.is_on.load(Relaxed) || command.id == CommandId::ConfigureFailPoint {
            return None;
        }
        let mut state = self.state.lock();
        let data = state.data.doc();
        // `isMaster` and `findAndModify` also have a spelling in lower case.
        let is_named =
            |listed: Value| listed.as_str().is_some_and(|listed| listed.eq_ignore_ascii_case(command.name));
        let applies = data.array("failCommands").values().any(is_named)
            && data.str("appName").is_none_or(|wanted| application == Some(wanted));
        if !applies || state.to_fail == 0 {
            return None;
        }
        if state.to_skip > 0 {
            state.to_skip -= 1;
            return None;
        }
        state.to_fail -= 1;
        state.failed += 1;
        self.is_on.store(state.to_fail > 0, Relaxed);
        Some(Failure(state.data.clone()))
    }
}

impl Failure {
    /// Returns a reply to give instead of running the command, or an error that closes the connection.
    pub async fn before(&self, command: &Command<'_>) -> io::Result<Option<DocBuf>> {
        let data = self.0.doc();
        if data.flag("blockConnection") {
            let millis = data.int("blockTimeMS").unwrap_or(0).max(0);
            tokio::time::sleep(Duration::from_millis(millis as u64)).await;
        }
        if data.flag("closeConnection") {
            return Err(ErrorKind::ConnectionAborted.into());
        }
        Ok(data.int("errorCode").map(|code| {
            let reply = raw! {
                "ok" => 0.0,
                "errmsg" => "Failing command via 'failCommand' failpoint",
                "code" => code as i32,
                "codeName" => NAMED.iter().find(|named| i64::from(named.0) == code).map(|named| named.1),
                "errorLabels" => is_transient(code, command).then(|| list!["TransientTransactionError"]),
            };
            self.labelled(reply)
        }))
    }

    pub fn after(&self, reply: DocBuf) -> DocBuf {
        match self.0.doc().doc("writeConcernError") {
            Some(error) => self.labelled(reply.doc().with("writeConcernError", error)),
            None => reply,
        }
    }

    /// The fail point's `errorLabels` replace the reply's own, even if that list is empty.
    fn labelled(&self, reply: DocBuf) -> DocBuf {
        let Some(labels) = self.0.doc().get("errorLabels") else { return reply };
        reply
            .doc()
            .with("errorLabels", Some(labels).filter(|_| !self.0.doc().array("errorLabels").is_empty()))
    }
}

/// Whether mongos would label this injected error as transient. It never labels one `RetryableWriteError`.
fn is_transient(code: i64, command: &Command) -> bool {
    let may_have_ended = command.spec().transaction == TransactionRole::Ends;
    command.in_transaction
        && (matches!(code, 24 | 112 | 239 | 246 | 250 | 251 | 267) || (is_outage(code) && !may_have_ended))
}

fn is_outage(code: i64) -> bool {
    is_state_change(code) || matches!(code, 6 | 7 | 89 | 134 | 262 | 9001)
}

/// The fail point for `getMore` is a `failCommand` whose error a change stream resumes from, as it would from a
/// real one with that code.
fn as_fail_command(request: Doc) -> DocBuf {
    let data = request.doc("data").unwrap_or(Doc::EMPTY);
    let code = data.int("errorCode").unwrap_or(1);
    let is_resumable = is_outage(code) || matches!(code, 63 | 133 | 150 | 234 | 13388);
    let mut data = data.without(&["failCommands", "errorCode", "errorLabels"]);
    data.put("failCommands", list!["getMore"]).put("errorCode", code);
    data.put("errorLabels", is_resumable.then(|| list!["ResumableChangeStreamError"]));
    request.with("data", data.finish())
}

/// How many matching commands to let pass, and how many to fail after those.
fn parse_mode(mode: Value) -> Result<(u64, u64)> {
    let count = |name| u64::try_from(mode.as_doc()?.int(name)?).ok();
    match (mode.as_str(), count("times"), count("skip")) {
        (Some("off"), ..) => Ok((0, 0)),
        (Some("alwaysOn"), ..) => Ok((0, u64::MAX)),
        (_, Some(times), None) => Ok((0, times)),
        (_, None, Some(skip)) => Ok((skip, u64::MAX)),
        _ => Err(Error::new(Code::BAD_VALUE, r#"mode must be "off", "alwaysOn", {times: N} or {skip: N}"#)),
    }
}

/// Unknown options are refused, since ignoring one would fail other commands than the test intends.
fn check_data(data: Doc) -> Result<()> {
    for field in data {
        let name = String::from_utf8_lossy(field.name);
        let is_well_typed = match &*name {
            "failCommands" | "errorLabels" => field.value.kind == kind::ARRAY,
            "appName" => field.value.kind == kind::STRING,
            "blockConnection" | "closeConnection" => field.value.kind == kind::BOOL,
            "blockTimeMS" | "errorCode" => field.value.as_int().is_some_and(|n| i32::try_from(n).is_ok()),
            "writeConcernError" => field.value.kind == kind::DOCUMENT,
            _ => {
                let message = format!("failCommand has no option {name} here; set that on a shard itself");
                return Err(Error::unsupported(message));
            }
        };
        if !is_well_typed {
            return Err(mistyped(&name));
        }
    }
    match data.has("failCommands") {
        true => Ok(()),
        false => Err(Error::new(Code::BAD_VALUE, "failCommand needs data.failCommands, a list of names")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::wire::{Encode, Message};

    fn set(mode: impl Encode, data: DocBuf) -> Result<FailPoint> {
        let point = FailPoint::default();
        point.set(raw! { "mode" => mode, "data" => data }.doc()).map(|_| point)
    }

    fn is_failed(point: &FailPoint, name: &str, application: Option<&str>) -> bool {
        let message = Message { body: raw! { name => 1, "$db" => "admin" }, sequences: Vec::new() };
        point.failure_for(&Command::parse(&message).unwrap(), application).is_some()
    }

    fn on_find() -> DocBuf {
        raw! { "failCommands" => list!["find"] }
    }

    #[test]
    fn modes_count_only_matching_commands() {
        let fails = |point: Result<FailPoint>| {
            let point = point.unwrap();
            ["find", "ping", "find", "find"].map(|name| is_failed(&point, name, None))
        };
        assert_eq!(fails(set("off", on_find())), [false; 4]);
        assert_eq!(fails(set("alwaysOn", on_find())), [true, false, true, true]);
        assert_eq!(fails(set(raw! { "times" => 2 }, on_find())), [true, false, true, false]);
        assert_eq!(fails(set(raw! { "skip" => 2 }, on_find())), [false, false, false, true]);
    }

    #[test]
    fn an_application_name_spares_other_clients() {
        let point = set(raw! { "times" => 1 }, on_find().doc().with("appName", "shop")).unwrap();
        let fails = [None, Some("blog"), Some("shop")].map(|name| is_failed(&point, "find", name));
        assert_eq!(fails, [false, false, true]);
    }

    #[test]
    fn a_failed_get_more_is_resumable_only_with_such_a_code() {
        let is_resumable = |code: i32| {
            let request = as_fail_command(raw! { "data" => raw! { "errorCode" => code } }.doc());
            request.doc().doc("data").unwrap().has("errorLabels")
        };
        assert_eq!([6, 10107, 234, 50].map(is_resumable), [true, true, true, false]);
    }

    #[test]
    fn what_it_would_ignore_is_refused() {
        let is = |result: Result<FailPoint>, code| result.is_err_and(|error| error.is(code));
        assert!(is(set(raw! { "times" => -1 }, on_find()), Code::BAD_VALUE));
        assert!(is(set("alwaysOn", raw! {}), Code::BAD_VALUE));
        assert!(is(set("alwaysOn", on_find().doc().with("errorCode", "x")), Code::TYPE_MISMATCH));
        assert!(is(set("alwaysOn", on_find().doc().with("namespace", "a.b")), Code::NOT_SUPPORTED));
    }

    #[tokio::test]
    async fn an_outage_is_transient_unless_the_transaction_may_have_committed() {
        let labels = async |name: &str, data: DocBuf| {
            let body = raw! { name => 1, "autocommit" => false, "$db" => "admin" };
            let message = Message { body, sequences: Vec::new() };
            let reply = Failure(data).before(&Command::parse(&message).unwrap()).await.unwrap().unwrap();
            reply.doc().array("errorLabels").values().count()
        };
        assert_eq!(labels("find", raw! { "errorCode" => 91 }).await, 1);
        assert_eq!(labels("commitTransaction", raw! { "errorCode" => 91 }).await, 0);
        assert_eq!(labels("commitTransaction", raw! { "errorCode" => 251 }).await, 1);
        assert_eq!(labels("find", raw! { "errorCode" => 91, "errorLabels" => list![] }).await, 0);
    }
}

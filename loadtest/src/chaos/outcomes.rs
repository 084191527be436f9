//! What a driver's result says about the fate of a write.

use mongodb::ClientSession;
use mongodb::error::{
    Error, ErrorKind, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT, WriteFailure,
};

use super::history::{Outcome, WriteKind};

const COMMIT_TRIES: usize = 3;
/// The codes that leave open whether a write ran: lost connections and leases, failovers, time limits,
/// and a retry whose history can't be trusted.
const UNSURE: [i32; 17] =
    [6, 7, 50, 64, 89, 91, 133, 134, 189, 217, 262, 9001, 10107, 11600, 11602, 13435, 13436];

/// Commits the session's transaction if its statements have succeeded, and else aborts it.
pub async fn conclude(session: &mut ClientSession, changed: Result<u64, Error>) -> Outcome {
    let changed = match changed {
        Ok(changed) => changed,
        Err(error) => {
            let _ = session.abort_transaction().await;
            return Outcome::Failed(describe(&error));
        }
    };
    let mut tries = 1;
    loop {
        match session.commit_transaction().await {
            Ok(()) => return Outcome::Acknowledged(changed),
            // Applications run the whole transaction again on this label.
            Err(error) if error.contains_label(TRANSIENT_TRANSACTION_ERROR) => {
                return Outcome::Failed(describe(&error));
            }
            Err(error) if error.contains_label(UNKNOWN_TRANSACTION_COMMIT_RESULT) && tries < COMMIT_TRIES => {
                tries += 1
            }
            Err(error) => return Outcome::Unknown(describe(&error)),
        }
    }
}

pub fn is_duplicate(error: &Error) -> bool {
    refusal(error).is_some_and(|(code, _)| code == 11000)
}

/// After a retry that found no server, the driver gives the first attempt's error.
pub fn judge(kind: WriteKind, error: &Error) -> Outcome {
    let was_never_sent = matches!(*error.kind, ErrorKind::ServerSelection { .. });
    let was_refused =
        kind != WriteKind::UpdateMany && refusal(error).is_some_and(|(code, _)| !UNSURE.contains(&code));
    if was_never_sent || was_refused {
        Outcome::Failed(describe(error))
    } else {
        Outcome::Unknown(describe(error))
    }
}

fn refusal(error: &Error) -> Option<(i32, &str)> {
    match &*error.kind {
        ErrorKind::Command(error) => Some((error.code, &error.message)),
        ErrorKind::Write(WriteFailure::WriteError(error)) => Some((error.code, &error.message)),
        _ => None,
    }
}

/// The report groups errors by what stands before the colon.
pub fn describe(error: &Error) -> String {
    match (refusal(error), &*error.kind) {
        (Some((code, message)), _) => format!("code {code}: {message}"),
        (_, ErrorKind::ServerSelection { .. }) => "no proxy".into(),
        (_, ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. }) => {
            format!("connection: {}", error.kind)
        }
        (_, ErrorKind::Write(WriteFailure::WriteConcernError(error))) => {
            format!("write concern: {}", error.message)
        }
        (_, other) => format!("other: {other}"),
    }
}

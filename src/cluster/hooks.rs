//! Places at which a test can stop a job or a commit. Without the feature `hooks` nothing can set one.

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::core::routing::Namespace;

/// A point in a move, a rename or a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The mover, the range deletion, a write or a commit is about to take the action of this name.
    Before(&'static str),
    /// The range has been copied, and not caught up.
    Copied,
    /// The range is in its critical section, and the recipient has all of it.
    BeforeCommit,
    /// The recipient owns the range, and the donor has deleted nothing.
    Committed,
    /// The donor has deleted one batch.
    Deleting,
    /// A rename holds both names, and is about to be sent to a shard.
    BeforeRename,
    /// The primary shard has renamed, and no other.
    HalfRenamed,
    /// Every shard has renamed, and the catalog hasn't.
    Renamed,
}

#[derive(Default)]
pub struct Hooks(Mutex<Vec<Armed>>);

struct Armed {
    namespace: String,
    step: Step,
    reached: CancellationToken,
    released: CancellationToken,
}

/// Keeps the next job on a collection at one step, until dropped.
#[cfg(feature = "hooks")]
pub struct Stop {
    reached: CancellationToken,
    _release: tokio_util::sync::DropGuard,
}

impl Hooks {
    pub async fn reach(&self, namespace: &Namespace, step: Step) {
        let is_here = |armed: &mut Armed| armed.step == step && armed.namespace == namespace.as_str();
        let stops: Vec<Armed> = self.0.lock().extract_if(.., is_here).collect();
        for stop in stops {
            stop.reached.cancel();
            stop.released.cancelled().await;
        }
    }

    #[cfg(feature = "hooks")]
    pub fn stop_at(&self, namespace: &str, step: Step) -> Stop {
        let (reached, released) = (CancellationToken::new(), CancellationToken::new());
        let stop = Stop { reached: reached.clone(), _release: released.clone().drop_guard() };
        self.0.lock().push(Armed { namespace: namespace.to_owned(), step, reached, released });
        stop
    }
}

#[cfg(feature = "hooks")]
impl Stop {
    /// Waits until the job stands at the step.
    pub async fn reached(&self) {
        self.reached.cancelled().await;
    }
}

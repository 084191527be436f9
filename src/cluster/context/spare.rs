//! Sessions that serve one short transaction after another, since each new one costs a shard a record.

use bson::Uuid;
use parking_lot::Mutex;

use crate::core::own_session::implicit;
use crate::core::wire::DocBuf;

#[derive(Default)]
pub struct SpareSessions(Mutex<Vec<SpareSession>>);

pub struct SpareSession {
    id: Uuid,
    number: i64,
}

impl SpareSessions {
    /// Gives a session with a `txnNumber` that it hasn't used.
    pub fn take(&self) -> SpareSession {
        let (id, number) = match self.0.lock().pop() {
            Some(last) => (last.id, last.number),
            None => (implicit(Uuid::new().bytes()), 0),
        };
        SpareSession { id, number: number + 1 }
    }

    /// Call this only once the transaction has ended, since the next would abort it.
    pub fn give_back(&self, session: SpareSession) {
        self.0.lock().push(session);
    }
}

impl SpareSession {
    /// The fields that name the transaction.
    pub fn envelope(&self) -> DocBuf {
        raw! { "lsid" => raw! { "id" => self.id }, "txnNumber" => self.number, "autocommit" => false }
    }
}

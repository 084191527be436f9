//! Reads a modelled shard's ledger.

use std::rc::Rc;
use std::time::Duration;

use super::Proxy;
use crate::cluster::fence::access::LedgerView;
use crate::cluster::fence::ledger::Ledger;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::sim::executor::MILLISECOND;
use crate::sim::model::{Concern, Member, Reply};
use crate::sim::world::{Safeguard, World};

const LEDGER_WAIT: Duration = Duration::from_secs(10);

impl Proxy {
    pub(super) async fn read_ledger(&self, shard: ShardId, view: LedgerView) -> Result<Ledger> {
        let (link, world) = (self.link(shard), self.world.clone());
        let reading =
            async { link.send(link.primary().await?, move |reply| serve(&world, view, reply)).await };
        let read = self.process.timeout(LEDGER_WAIT, reading).await;
        let mut ledger =
            read.unwrap_or_else(|| Err(Error::new(Code::EXCEEDED_TIME_LIMIT, "no answer in time")))?;
        self.hide_from_safeguard(view, &mut ledger);
        Ok(ledger)
    }

    /// A safeguard that is off doesn't see the intents that it would act on.
    fn hide_from_safeguard(&self, view: LedgerView, ledger: &mut Ledger) {
        let (world, term) = (&self.world, ledger.term);
        let is_sweep = self.leasing.borrow().contains(&world.current());
        match view {
            LedgerView::Local if is_sweep && !world.has(Safeguard::BlockingOnOverdueIntents) => {
                ledger.open.iter_mut().filter(|own| own.term == term).for_each(|own| own.namespaces.clear());
            }
            LedgerView::Local if !is_sweep && !world.has(Safeguard::BarrierAwaitsIntents) => {
                ledger.open.clear()
            }
            LedgerView::Snapshot(Some(_)) if !world.has(Safeguard::TornCheck) => ledger.open.clear(),
            _ => {}
        }
    }
}

/// A read that is no snapshot may yield after any record, and then reads the rest as it is later.
fn serve(world: &World, view: LedgerView, reply: Reply<Ledger>) {
    let before = reply.member.latest().data.ledger.clone();
    let yields = before.len() > 1 && !matches!(view, LedgerView::Snapshot(_)) && world.chance(30);
    let count = if yields { world.roll(1..before.len() as u64) as usize } else { 0 };
    let read = move |member: &Rc<Member>| {
        let entry = match view {
            LedgerView::Snapshot(Some(time)) => member.at(time)?,
            LedgerView::Snapshot(None) => member.majority(None, 0)?.0,
            _ => member.latest(),
        };
        let last = before.keys().take(count).next_back();
        let rest = entry.data.ledger.iter().filter(|(id, _)| Some(*id) > last);
        let records = before.iter().take(count).chain(rest).map(|(_, record)| record.doc());
        Ledger::new(member.election(), Some(entry.time), records)
    };
    let is_linearizable =
        matches!(view, LedgerView::Linearizable) && world.has(Safeguard::LinearizableLedger);
    let concern = if is_linearizable { Concern::Linearizable } else { Concern::Local };
    match yields {
        true => world
            .at(world.now() + world.roll(0..5 * MILLISECOND), move || reply.run_as_primary(concern, read)),
        false => reply.run_as_primary(concern, read),
    }
}

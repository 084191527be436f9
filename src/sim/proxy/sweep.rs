//! Mirrors `jobs/sweep/mod.rs`.

use std::ops::Range;
use std::time::Duration;

use bson::oid::ObjectId;

use super::jobs::Leader;
use super::token::TokenSession;
use crate::error::Result;
use crate::jobs::sweep::machine::{Action, Outcome, Sweeper};
use crate::routing::Namespace;
use crate::sim::model::{Id, Role, collection_of, ids_of};

const BATCH_DOCUMENTS_MAX: usize = 3;

struct Pass {
    session: TokenSession,
    rest: Range<Id>,
}

pub async fn run(leader: &Leader, namespace: Namespace, id: ObjectId) {
    let (proxy, mut sweeper) = (&leader.proxy, Sweeper::new(namespace, id, Duration::ZERO));
    let (mut pass, mut outcome) = (None, Ok(Outcome::Done));
    while let Some(action) = sweeper.next(outcome, &proxy.table()) {
        outcome = act(leader, &sweeper, &mut pass, action).await;
        if let Err(error) = &outcome {
            note!(proxy.world, "{proxy} sweep of {}: {error}", sweeper.namespace);
        }
    }
}

async fn act(leader: &Leader, sweeper: &Sweeper, pass: &mut Option<Pass>, action: Action) -> Result<Outcome> {
    let (proxy, table) = (&leader.proxy, leader.proxy.table());
    let Some(leftover) = sweeper.leftover(&table) else { return Ok(Outcome::Done) };
    let (shard, collection) = (leftover.shard, collection_of(&sweeper.namespace));
    let ids = ids_of(collection, &leftover.bounds.range(&table.sharded(&sweeper.namespace)?.pattern)?);
    note!(proxy.world, "{proxy} sweep of {ids:?} on {shard:?}: {}", action.name());
    proxy.reach(action.name(), shard).await;
    match action {
        Action::Pass(barrier) => tokio::select! {
            biased;
            result = proxy.pass(std::slice::from_ref(&barrier)) => result?,
            _ = proxy.routes.wait_for(|table| sweeper.leftover(table).is_none()) => {}
        },
        Action::Seal(token) => {
            drop(TokenSession::claim(proxy, shard, (collection, Role::Copy), token).await?)
        }
        Action::CheckQuarantine => {
            let strikes = proxy.strikes(shard).await?;
            return Ok(Outcome::Quarantined(strikes.iter().any(|strike| strike.ended.is_none())));
        }
        Action::Claim => {
            let session =
                TokenSession::claim(proxy, shard, (collection, Role::Sweep), leader.draw_token()).await?;
            *pass = Some(Pass { session, rest: ids });
        }
        Action::Delete => return pass.as_mut().expect("the sweep should have a token").delete().await,
        Action::Pause(duration) => proxy.process.sleep(duration).await,
        Action::Reach(_) => {}
        Action::Block(_) => unreachable!("no client goes around the proxies"),
        Action::Finish(time) => leader.commit(|change| sweeper.finish(time, change)).await?,
    }
    Ok(Outcome::Done)
}

impl Pass {
    async fn delete(&mut self) -> Result<Outcome> {
        let batch = self.session.begin().await?;
        let found = batch.snapshot.documents_in(self.rest.clone()).take(BATCH_DOCUMENTS_MAX);
        let deletes: Vec<_> = found.map(|(id, _)| (id, None)).collect();
        let last = deletes.last().map(|(id, _)| *id);
        let time = self.session.commit(batch, deletes).await?;
        let Some(last) = last else { return Ok(Outcome::Empty(time)) };
        self.rest.start = last;
        Ok(Outcome::Done)
    }
}

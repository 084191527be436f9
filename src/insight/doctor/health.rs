//! The part of a diagnosis that needs no catalog and samples nothing, and so can be had in any outage.

use std::sync::Arc;

use futures_util::future::{OptionFuture, join_all};

use super::members::{self, Survey};
use super::{Finding, capitalized, leases, shards, speed, transactions};
use crate::cluster::backend::Backend;
use crate::cluster::context::{Cluster, Shard};
use crate::core::error::Error;
use crate::core::routing::ShardId;
use crate::core::routing::records::ShardRecord;
use crate::insight::outage;

pub struct Health {
    pub findings: Vec<Finding>,
    pub unfit: Unfit,
    pub(super) catalog_problem: Option<Error>,
}

/// The shards that would keep the doctor waiting, each with a word for its state.
#[derive(Clone, Default, PartialEq)]
pub struct Unfit(Vec<(ShardId, &'static str)>);

/// What one replica set has shown.
#[derive(Default)]
struct Visit {
    findings: Vec<Finding>,
    state: Option<&'static str>,
    members: Survey,
}

impl Unfit {
    pub(super) fn state_of(&self, shard: ShardId) -> Option<&'static str> {
        self.0.iter().find(|(id, _)| *id == shard).map(|(_, state)| *state)
    }
}

impl Health {
    pub async fn check(cluster: &Arc<Cluster>) -> Health {
        let (known, catalog) = (cluster.table(), &cluster.catalog.backend());
        let is_on_a_shard = known
            .shards()
            .iter()
            .any(|shard| cluster.backend(shard.number).is_ok_and(|own| own.name == catalog.name));
        let (loaded, visits, of_catalog) = tokio::join!(
            outage::reload(cluster),
            join_all(known.shards().iter().map(|record| visit_shard(cluster, record))),
            OptionFuture::from((!is_on_a_shard).then(|| Box::pin(visit_catalog(catalog)))),
        );
        let visits = known.shards().iter().zip(visits);
        let visits = Vec::from_iter(visits.map(|(record, visit)| unless_down(cluster, record, visit)));
        let states = known.shards().iter().zip(&visits);
        let unfit = Unfit(states.filter_map(|(record, visit)| Some((record.number, visit.state?))).collect());
        let catalog_problem = loaded.err();
        let mut findings = Vec::from_iter(catalog_problem.as_ref().map(|error| catalog_down(catalog, error)));
        let mut clocks = Vec::new();
        for visit in visits.into_iter().chain(of_catalog) {
            findings.extend(visit.findings.into_iter().chain(visit.members.findings));
            clocks.extend(visit.members.clocks);
        }
        findings.extend(members::wrong_clocks(&clocks));
        findings.extend(shards::known_faults(cluster, &cluster.table()));
        findings.extend(transactions::lasting_doubts(cluster));
        Health { findings, unfit, catalog_problem }
    }
}

/// A primary that has gone down during the check explains whatever the visit has found.
fn unless_down(cluster: &Cluster, record: &ShardRecord, visit: Option<Visit>) -> Visit {
    // A shard that has been removed meanwhile is not down.
    let Ok(backend) = cluster.backend(record.number) else { return Visit::default() };
    visit.filter(|_| backend.has_primary()).unwrap_or_else(|| Visit {
        findings: vec![shards::down(record)],
        state: Some("down"),
        ..Visit::default()
    })
}

async fn visit_shard(cluster: &Cluster, record: &ShardRecord) -> Option<Visit> {
    let shard = cluster.shard(record.number).ok().filter(|shard| shard.backend.has_primary())?;
    Some(Box::pin(visit_live_shard(&shard, record)).await)
}

async fn visit_live_shard(shard: &Shard, record: &ShardRecord) -> Visit {
    let (backend, set) = (&*shard.backend, format!("shard {}", record.name));
    if let Some(refusal) = backend.trust().refusal() {
        return Visit { findings: Vec::from_iter(shards::locked_out(record, &refusal)), ..Visit::default() };
    }
    let (lost, slow, quarantines, arbiter, members) = tokio::join!(
        leases::lost(shard, &record.name),
        speed::check(backend, &set),
        leases::quarantines(backend, &record.name),
        shards::arbiter(backend, record),
        members::survey(backend, &set),
    );
    let state = lost.as_ref().map(|_| "out of this proxy's reach").or(slow.as_ref().map(|_| "slow"));
    let findings = lost.into_iter().chain(slow).chain(quarantines).chain(arbiter).collect();
    Visit { findings, state, members }
}

/// Visits a replica set that has the catalog and is no shard.
async fn visit_catalog(backend: &Backend) -> Visit {
    if !backend.has_primary() {
        return Visit::default();
    }
    let set = format!("catalog's replica set {}", backend.name);
    let (slow, members) = tokio::join!(speed::check(backend, &set), members::survey(backend, &set));
    Visit { findings: Vec::from_iter(slow), state: None, members }
}

fn catalog_down(backend: &Backend, error: &Error) -> Finding {
    let cure = match backend.has_primary() {
        true => format!("Look for the cause in the log of the primary of {}.", backend.name),
        false => format!("Bring back a majority of the members of {}.", backend.name),
    };
    Finding {
        kind: "catalog-down",
        ns: None,
        problem: "This proxy can't read the catalog, so sharding commands and moves wait.".to_owned(),
        evidence: capitalized(&error.to_string()),
        cure: format!(
            "{cure} Keep the proxies running: they serve without the catalog, but can't start without it."
        ),
    }
}

//! The commands that steer the balancer, and report on it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Request, ok};
use crate::cluster::balancer::{self, policy::Reason};
use crate::cluster::catalog::{CHUNK_MEGABYTES, JobRecord};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, Namespace, OWN_DATABASE};
use crate::core::task::{CollectionOptions, Setting};
use crate::core::wire::{Doc, DocBuf, Value};

const STOP_POLL: Duration = Duration::from_millis(50);
/// How long `balancerStop` waits for the last job, unless the command has a `maxTimeMS`.
const STOP_WAIT: Duration = Duration::from_secs(60);

impl Request<'_> {
    pub(super) async fn start_balancer(&self) -> Result<DocBuf> {
        if self.is_dry_run() {
            return Ok(self.preview_balancing(|_| {}).await?.reply());
        }
        self.cluster.catalog.set_balancer(true).await.and(Ok(ok()))
    }

    /// Replies once the balancer's last job has ended, or been rolled back.
    pub(super) async fn stop_balancer(&self) -> Result<DocBuf> {
        let (catalog, began) = (&self.cluster.catalog, Instant::now());
        catalog.set_balancer(false).await?;
        while catalog.balancer_state().await?.is_in_round && !catalog.balancing().await?.is_on {
            if self.command.max_time_ms.is_none() && began.elapsed() > STOP_WAIT {
                return Err(Error::new(
                    Code::MAX_TIME_EXPIRED,
                    "the balancer is stopped, but its last job hasn't ended; see listMoves",
                ));
            }
            sleep(STOP_POLL).await;
        }
        Ok(ok())
    }

    pub(super) async fn balancer_status(&self) -> Result<DocBuf> {
        let (settings, state) =
            tokio::try_join!(self.cluster.catalog.balancing(), self.cluster.catalog.balancer_state())?;
        Ok(raw! {
            "mode" => if settings.is_on { "full" } else { "off" }, "inBalancerRound" => state.is_in_round,
            "numBalancerRounds" => state.rounds, "ok" => 1.0,
        })
    }

    pub(super) async fn compliance(&self) -> Result<DocBuf> {
        let namespace = self.sharded()?.namespace();
        // Read the jobs before the routing, so that a move which ends in between is counted.
        let jobs = self.cluster.catalog.unfinished_jobs().await?;
        let table = self.cluster.reload().await?;
        let picture = balancer::picture(self.cluster, &table, table.sharded(namespace)?, &[]).await?;
        let group = self.table.group_names(namespace);
        let is_balancing = |job: &JobRecord| group.contains(&job.scope) && balancer::is_own(job);
        let violation = picture.violation().or(jobs.iter().any(is_balancing).then_some(Reason::Imbalance));
        Ok(raw! {
            "chunkSize" => picture.limit as f64 / f64::from(1 << 20), "balancerCompliant" => violation.is_none(),
            "firstComplianceViolation" => violation.map(Reason::name), "ok" => 1.0,
        })
    }

    /// A `chunkSize` of 0 goes back to the cluster's.
    pub(super) async fn configure_balancing(&self) -> Result<DocBuf> {
        let (collection, megabytes) = (self.sharded()?, self.optional("chunkSize", Value::as_f64)?);
        if megabytes.is_some_and(|size| size != 0.0 && !CHUNK_MEGABYTES.contains(&(size as i64))) {
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                "chunkSize must be 1 to 1024, in MB, or 0 for the cluster's",
            ));
        }
        let options = CollectionOptions {
            chunk_bytes: megabytes.map(|size| (size * f64::from(1 << 20)) as i64),
            defragments: self.switch("defragmentCollection")?,
            merges: self.switch("enableAutoMerger")?,
            no_balance: self
                .switch("enableBalancing")?
                .map(|is_enabled| !is_enabled)
                .or(self.switch("noBalance")?),
            by_load: self.switch("balanceByLoad")?,
            ..CollectionOptions::default()
        };
        self.set_options(collection, options).await
    }

    pub(super) async fn allow_migrations(&self) -> Result<DocBuf> {
        let (collection, may_move) =
            (self.sharded()?, Some(self.required("allowMigrations", Value::as_bool)?));
        self.set_options(collection, CollectionOptions { may_move, ..CollectionOptions::default() }).await
    }

    /// The one update of `config.collections` that clients may make.
    pub(super) async fn set_no_balance(&self) -> Result<DocBuf> {
        let statements = self.command.documents("updates")?;
        let wishes =
            statements.iter().map(|statement| no_balance_in(*statement)).collect::<Option<Vec<bool>>>();
        let wishes = wishes.ok_or_else(|| {
            let cure = "only {$set: {noBalance: true}} and its reverse can be written; use the sharding commands for the rest";
            Error::new(Code::UNAUTHORIZED, format!("of config.collections, {cure}"))
        })?;
        let (mut matched, mut modified) = (0, 0);
        for (statement, wish) in statements.iter().zip(wishes) {
            let find = raw! { "find" => "collections", "filter" => statement.get("q"), "limit" => (!statement.flag("multi")).then_some(1) };
            for found in self.cluster.catalog.backend().read(OWN_DATABASE, find).await? {
                matched += 1;
                if found.doc().flag("noBalance") != wish {
                    let namespace = Namespace::parse(found.doc().str("_id").unwrap_or_default())?;
                    let options =
                        CollectionOptions { no_balance: Some(wish), ..CollectionOptions::default() };
                    self.configure(Setting::Collection { namespace, options }).await?;
                    modified += 1;
                }
            }
        }
        Ok(raw! { "n" => matched, "nModified" => modified, "ok" => 1.0 })
    }

    async fn set_options(&self, collection: &Collection, options: CollectionOptions) -> Result<DocBuf> {
        self.configure(Setting::Collection { namespace: collection.namespace().clone(), options }).await
    }
}

fn no_balance_in(statement: Doc) -> Option<bool> {
    let update = statement
        .doc("u")
        .filter(|update| update.iter().count() == 1 && !statement.flag("upsert") && statement.has("q"))?
        .first()?;
    let value = update.value.as_doc().filter(|fields| fields.iter().count() == 1)?.get("noBalance")?;
    match update.name {
        b"$set" => value.as_bool(),
        b"$unset" => Some(false),
        _ => None,
    }
}

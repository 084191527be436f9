//! `serverStatus` and `config.mongos`, which are about the proxy itself.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Frontend;
use crate::core::error::Result;
use crate::core::wire::{DOCUMENT_BYTES_MAX, Doc, DocBuf, List};

/// The wait for the version is short, because `serverStatus` is most needed when a shard is down.
const VERSION_WAIT: Duration = Duration::from_secs(1);
const PING_PERIOD: Duration = Duration::from_secs(10);

impl Frontend {
    pub async fn stay_listed(self: Arc<Self>) {
        let ping = async {
            loop {
                let version = self.version.get_or_try_init(|| self.read_version()).await.ok();
                let fields = bson::doc! {
                    "up": self.totals.uptime().as_secs() as i64, "mongoVersion": version, "waiting": true,
                    "shardgate": env!("CARGO_PKG_VERSION"),
                };
                // An error is ignored, since the next ping writes the same record.
                let _ = self.router.cluster.catalog.put_proxy(&self.listed_name(), fields).await;
                sleep(PING_PERIOD).await;
            }
        };
        self.leaving.run_until_cancelled(ping).await;
    }

    pub async fn unlist(&self) -> Result<()> {
        self.router.cluster.catalog.forget_proxy(&self.listed_name()).await
    }

    /// The name uses the host name, since proxies on different machines often listen on the same address.
    fn listed_name(&self) -> String {
        format!("{}:{}", host_name(), self.address.port())
    }

    pub(super) async fn server_status(&self, command: Doc<'_>) -> DocBuf {
        let uptime = self.totals.uptime();
        let version = timeout(VERSION_WAIT, self.version.get_or_try_init(|| self.read_version())).await;
        let mut status = raw! {
            "host" => self.address.to_string(),
            "version" => version.ok().and_then(Result::ok),
            "process" => "mongos",
            "shardgate" => raw! { "version" => env!("CARGO_PKG_VERSION") },
            "pid" => i64::from(std::process::id()),
            "uptime" => uptime.as_secs() as f64,
            "uptimeMillis" => uptime.as_millis() as i64,
            "uptimeEstimate" => uptime.as_secs() as i64,
            "localTime" => bson::DateTime::now(),
        }
        .doc()
        .without(&[]);
        for (name, section) in self.totals.sections().into_iter().chain([("mem", memory())]) {
            status.put(name, command.get(name).is_none_or(|wish| wish.is_truthy()).then_some(section));
        }
        status.put("ok", 1.0).finish()
    }

    /// Older drivers ask for the version before they log in. They get only that, from a cached value.
    pub(super) async fn public_build_info(&self) -> Result<DocBuf> {
        let version = self.version.get_or_try_init(|| self.read_version()).await?;
        let numbers = version.split(['.', '-']).take(3).map(|number| number.parse::<i32>().unwrap_or(0));
        Ok(raw! {
            "version" => version, "versionArray" => numbers.chain([0]).collect::<List>(),
            "maxBsonObjectSize" => DOCUMENT_BYTES_MAX as i32, "ok" => 1.0,
        })
    }

    /// Reads the oldest shard's version. Clients choose features by it, so it must agree with `buildInfo`.
    async fn read_version(&self) -> Result<String> {
        let info = self.router.cluster.default_backend()?.run("admin", raw! { "buildInfo" => 1 }).await?;
        Ok(info.doc().str("version").unwrap_or_default().to_owned())
    }
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Reports the process's memory in MiB, if the system has `/proc`.
fn memory() -> DocBuf {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let size = |field: usize| {
        let pages: usize = pages.split(' ').nth(field)?.parse().ok()?;
        i32::try_from((pages * rustix::param::page_size()) >> 20).ok()
    };
    raw! { "bits" => usize::BITS as i32, "resident" => size(1), "virtual" => size(0), "supported" => size(0).is_some() }
}

//! Starts and stops a whole proxy.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::backend::Backend;
use crate::balancer;
use crate::catalog::Catalog;
use crate::cursor::sweep_workspaces;
use crate::execute::Router;
use crate::fence::{Fence, joined_cluster};
use crate::frontend::Frontend;
use crate::jobs::{self, Hooks};
use crate::observe::Metrics;
use crate::routing::ShardId;
use crate::routing::records::ShardRecord;
use crate::settings::Settings;

/// How long running requests get to end when the proxy stops.
const DRAIN_WAIT: Duration = Duration::from_secs(5);

/// A running proxy. Dropping it stops it as a crash would; [`Proxy::shutdown`] is the clean way.
pub struct Proxy {
    address: SocketAddr,
    frontend: Arc<Frontend>,
    resigned: CancellationToken,
    #[cfg(feature = "hooks")]
    hooks: Arc<Hooks>,
}

impl Proxy {
    /// Adopts the backend as the first shard unless a proxy has done so before, and starts serving
    /// on the current tokio runtime.
    pub async fn start(settings: Settings) -> Result<Proxy> {
        settings.validate()?;
        let bind = async |address| {
            TcpListener::bind(address).await.with_context(|| format!("can't listen on {address}"))
        };
        let listener = bind(settings.listen).await?;
        let address = listener.local_addr()?;
        if !address.ip().to_canonical().is_loopback() {
            tracing::warn!(%address, "there is no authentication: whoever can reach this address can read and change all data");
        }
        let http = match settings.http {
            Some(address) => Some(bind(address).await?),
            None => None,
        };
        let fence = join_cluster(settings).await?;
        let (metrics, hooks, resigned) = (Metrics::new(), Arc::<Hooks>::default(), CancellationToken::new());
        let campaign = jobs::campaign(fence.clone(), hooks.clone(), balancer::run).await;
        let campaign = resigned.clone().run_until_cancelled_owned(campaign);
        fence.spawn(async move { campaign.await.unwrap_or_default() });
        if let Some(http) = http {
            tracing::info!("metrics are at http://{}/metrics", http.local_addr()?);
            fence.spawn(metrics.clone().serve(http));
        }
        let frontend = Arc::new(Frontend::new(Router::new(fence.clone()), metrics, address));
        let keeper = frontend.clone();
        fence.spawn(async move { keeper.router.upkeep().await });
        fence.spawn(frontend.clone().stay_listed());
        fence.spawn(sweep_workspaces(fence.clone()));
        fence.spawn(frontend.clone().accept(listener));
        Ok(Proxy {
            address,
            frontend,
            resigned,
            #[cfg(feature = "hooks")]
            hooks,
        })
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The connection string for clients.
    pub fn uri(&self) -> String {
        format!("mongodb://{}/", self.address)
    }

    /// Lets running requests end, hands over the jobs, and leaves the shards' gates.
    pub async fn shutdown(self) {
        let (frontend, fence) = (&self.frontend, &self.frontend.router.fence);
        frontend.draining.cancel();
        frontend.connections.close();
        let _ = timeout(DRAIN_WAIT, frontend.connections.wait()).await;
        self.resigned.cancel();
        let leaving = async {
            tokio::join!(frontend.router.close(), fence.catalog.resign(&fence.incarnation), frontend.unlist())
        };
        let _ = timeout(DRAIN_WAIT, leaving).await;
        fence.stop().await;
    }

    /// Stops this proxy's next move or rename of `namespace` at `step`, until the result is dropped.
    #[cfg(feature = "hooks")]
    pub fn stop_at(&self, namespace: &str, step: jobs::Step) -> jobs::Stop {
        self.hooks.stop_at(namespace, step)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.frontend.router.fence.abandon();
    }
}

async fn join_cluster(settings: Settings) -> Result<Arc<Fence>> {
    let first = watch_set(&settings.backend, &settings).await.context("backend")?;
    let home = match &settings.catalog {
        Some(uri) => watch_set(uri, &settings).await.context("catalog")?,
        None => first.clone(),
    };
    let host = jobs::check_backend(&first).await?;
    let record = ShardRecord::new(&first.name, host, ShardId::FIRST);
    let catalog = Catalog::open(home, record, joined_cluster(&first).await?).await?;
    Ok(Fence::start(settings, Arc::new(catalog), first).await?)
}

async fn watch_set(uri: &str, settings: &Settings) -> Result<Arc<Backend>> {
    let backend = Backend::new(uri, settings).await?;
    backend.check_seeds().await?;
    Ok(Arc::new(backend))
}

//! Starts and stops a whole proxy.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::{BoxFuture, LocalBoxFuture, OptionFuture, join_all};
use tokio::net::{TcpListener, TcpSocket};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::cluster::backend::Backend;
use crate::cluster::balancer;
use crate::cluster::context::Cluster;
#[cfg(feature = "hooks")]
use crate::cluster::hooks;
use crate::cluster::jobs;
use crate::cluster::recovery::open_catalog;
use crate::server::cursor::drop_abandoned_workspaces;
use crate::server::execute::Router;
use crate::server::frontend::{Frontend, Member, Port, read_tls_files};
use crate::server::web;
use crate::support::settings::Settings;
use crate::support::worker::Workers;

/// How long a proxy that stops tries to tidy up after itself.
const LEAVE_WAIT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(300);
/// When a proxy goes, all its clients come to the others at once.
const BACKLOG: u32 = 4096;

/// A running proxy. Dropping it stops it as a crash would; [`Proxy::shutdown`] is the clean way.
pub struct Proxy {
    address: SocketAddr,
    http_address: Option<SocketAddr>,
    frontend: Arc<Frontend>,
    resigned: CancellationToken,
    _workers: Arc<Workers>,
}

impl Proxy {
    /// Adopts the backend as the first shard unless it is a shard already, and starts serving.
    /// Leases and jobs run on the current tokio runtime, and clients on threads of their own.
    // The body of a public `async fn` is compiled again in each crate that awaits it, with all that it calls.
    #[inline(never)]
    pub fn start(settings: Settings) -> LocalBoxFuture<'static, Result<Proxy>> {
        Box::pin(Proxy::launch(settings))
    }

    async fn launch(settings: Settings) -> Result<Proxy> {
        settings.validate()?;
        let tls = read_tls_files(&settings)?;
        let bind = |address| listen_on(address).with_context(|| format!("can't listen on {address}"));
        let (listener, http) = (bind(settings.listen)?, settings.http.map(bind).transpose()?);
        let address = listener.local_addr()?;
        let mut listeners = vec![(Port::Usual, listener)];
        listeners.extend(
            settings.proxy_protocol_listen.map(bind).transpose()?.map(|own| (Port::ProxyProtocol, own)),
        );
        let as_member = settings.replica_set_listen.map(bind).transpose()?;
        let member_address = as_member.as_ref().map(TcpListener::local_addr).transpose()?;
        listeners.extend(as_member.map(|own| (Port::ReplicaSet, own)));
        let workers =
            Arc::new(Workers::start(settings.threads).context("can't start the threads for clients")?);
        let cluster = join_cluster(settings).await?;
        let joining = OptionFuture::from(member_address.map(|address| Member::join(&cluster, address)));
        let member = match joining.await.transpose() {
            Ok(member) => member,
            Err(error) => {
                cluster.stop().await;
                return Err(error);
            }
        };
        let resigned = CancellationToken::new();
        let campaign = jobs::campaign(cluster.clone(), cluster.hooks.clone(), beside_jobs).await;
        let campaign = resigned.clone().run_until_cancelled_owned(campaign);
        let leader = cluster.clone();
        cluster.spawn(async move {
            tokio::select! {
                _ = campaign => {}
                () = leader.disowned() => {}
            }
        });
        let frontend = Arc::new(Frontend::new(Router::new(cluster.clone()), address, member, tls));
        let http_address = http.as_ref().map(TcpListener::local_addr).transpose()?;
        http.into_iter().for_each(|http| cluster.spawn(web::serve(frontend.clone(), http)));
        let keeper = frontend.clone();
        cluster.spawn(async move { keeper.router.upkeep().await });
        cluster.spawn(frontend.clone().stay_listed());
        cluster.spawn(frontend.clone().stay_member());
        cluster.spawn(drop_abandoned_workspaces(cluster.clone()));
        cluster.spawn(frontend.clone().accept(listeners, workers.clone()));
        Ok(Proxy { address, http_address, frontend, resigned, _workers: workers })
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The connection string for clients, less their credentials and their TLS files.
    pub fn uri(&self) -> String {
        format!(
            "mongodb://{}/{}",
            self.address,
            if self.frontend.tls.load().is_some() { "?tls=true" } else { "" }
        )
    }

    /// Where a browser finds the status page, if `http` is set.
    pub fn page_url(&self) -> Option<String> {
        let scheme = if self.frontend.tls.load().is_some() { "https" } else { "http" };
        Some(format!("{scheme}://{}/", self.http_address?))
    }

    /// Reads the TLS files again, for new connections to clients and to replica sets. Each side keeps
    /// what it had if its files are of no use.
    #[inline(never)]
    pub fn reload_tls(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let cluster = &self.frontend.router.cluster;
            let own = read_tls_files(&cluster.settings).map(|config| self.frontend.tls.store(config));
            let backends = cluster.backends();
            let others = join_all(backends.iter().map(|backend| backend.reload_tls())).await;
            own.and(others.into_iter().try_for_each(|outcome| Ok(outcome?)))
        })
    }

    /// Sends drivers to other proxies, lets running requests end, hands over the jobs, and leaves
    /// the shards' gates.
    #[inline(never)]
    pub fn shutdown(self) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let (frontend, cluster) = (&self.frontend, &self.frontend.router.cluster);
            frontend.drain().await;
            self.resigned.cancel();
            let leaving = async {
                let resigning = cluster.catalog.resign(&cluster.incarnation);
                tokio::join!(
                    frontend.router.close(),
                    resigning,
                    frontend.unlist(),
                    frontend.step_down(),
                    jobs::direct::give_back_profilers(cluster)
                )
            };
            let _ = timeout(LEAVE_WAIT, leaving).await;
            cluster.stop().await;
        })
    }

    /// Stops this proxy's next move, rename or commit of `namespace` at `step`, until the result is dropped.
    #[cfg(feature = "hooks")]
    pub fn stop_at(&self, namespace: &str, step: hooks::Step) -> hooks::Stop {
        self.frontend.router.cluster.hooks.stop_at(namespace, step)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.frontend.router.cluster.abandon();
    }
}

async fn beside_jobs(cluster: Arc<Cluster>) {
    tokio::join!(balancer::run(cluster.clone()), jobs::keep_users_alike(cluster));
}

fn listen_on(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Clients' sockets inherit these. Without them, those of a machine that died would stay for ever.
    socket.set_keepalive(true)?;
    rustix::net::sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn join_cluster(settings: Settings) -> Result<Arc<Cluster>> {
    let named = Arc::new(Backend::new(&settings.backend, &settings).await.context("backend")?);
    for (_, address) in settings.client_ports() {
        ensure!(
            named.account().is_some()
                || settings.allow_unauthenticated
                || address.ip().to_canonical().is_loopback(),
            "without authentication, whoever can reach {address} could read and change all data; put an account in \
             the backend's URI, listen on 127.0.0.1, or pass --allow-unauthenticated"
        );
    }
    let (catalog, number) = open_catalog(&named, &settings).await?;
    let cluster = Cluster::start(settings, Arc::new(catalog), (named, number)).await?;
    if let Err(error) = cluster.await_witnesses().await {
        cluster.stop().await;
        return Err(error.into());
    }
    Ok(cluster)
}

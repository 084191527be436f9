//! The commands and reports about clients that go around the proxy.

use futures_util::future::try_join_all;

use super::Request;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::direct::connections;
use crate::core::error::{Code, Error, Result};
use crate::core::task::{CollectionOptions, Setting};
use crate::core::wire::{DocBuf, List, Value};

/// `listDirectClients`: who is connected to a shard, whatever it uses there.
pub async fn list(cluster: &Cluster) -> Result<DocBuf> {
    let table = cluster.table();
    let on = async |shard| Ok::<_, Error>((shard, connections(&*cluster.backend(shard)?).await?));
    let mut clients = List::new();
    for (shard, mut connections) in try_join_all(table.shard_ids().iter().map(on)).await? {
        connections.sort();
        clients.extend(connections.chunk_by(PartialEq::eq).map(|alike| {
            raw! {
                "shard" => table.shard_name(shard), "address" => &alike[0].host, "appName" => &alike[0].app_name,
                "driver" => &alike[0].driver, "connections" => alike.len() as i32,
            }
        }));
    }
    Ok(raw! { "clients" => clients, "ok" => 1.0 })
}

impl Request<'_> {
    pub(super) async fn allow_direct_clients(&self) -> Result<DocBuf> {
        let (namespace, allows) = (self.namespace()?, self.required("allowDirectClients", Value::as_bool)?);
        if self.table.collection(&namespace).is_none() {
            let cause =
                format!("{namespace} is neither sharded nor being moved, so no direct client holds it up");
            return Err(Error::new(Code::NOT_SHARDED, cause));
        }
        let options =
            CollectionOptions { allows_direct_clients: Some(allows), ..CollectionOptions::default() };
        self.configure(Setting::Collection { namespace, options }).await
    }
}

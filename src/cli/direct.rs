//! Warns of clients that go around the proxy, which is the likeliest way to lose sight of a write.

use bson::doc;
use serde::Deserialize;

use super::remote::{Remote, table};

#[derive(Deserialize)]
struct Listing {
    clients: Vec<Client>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Client {
    shard: String,
    address: Option<String>,
    app_name: Option<String>,
    driver: Option<String>,
    connections: i64,
}

pub async fn warn(remote: &Remote) {
    let clients = match remote.admin::<Listing>(doc! { "listDirectClients": 1 }).await {
        Ok(listing) if listing.clients.is_empty() => return,
        Ok(listing) => listing.clients,
        Err(error) => {
            return eprintln!("warning: can't look for clients that are connected directly: {error:#}");
        }
    };
    let row = |client: Client| {
        let [address, application, driver] =
            [client.address, client.app_name, client.driver].map(Option::unwrap_or_default);
        [client.shard, address, application, driver, client.connections.to_string()]
    };
    eprintln!(
        "warning: these clients are connected to a shard directly:\n{}\n\
         No chunk moves while one of them is seen to use this collection, since it would read only a part, and \
         write where no proxy looks. Point its applications at a proxy first; the others may stay.",
        table(["Shard", "Address", "Application", "Driver", "Connections"], clients.into_iter().map(row))
    );
}

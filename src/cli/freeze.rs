//! `serve --freeze-at`, with which tests catch a leader's process in the middle of its moves.

use futures_util::future::join_all;
use shardgate::{Proxy, Step};
use signal_hook::consts::SIGSTOP;
use signal_hook::low_level::raise;

/// Each place is `NAMESPACE=ACTION`. Once a job stands at each, this prints a line and sends the
/// process SIGSTOP. After SIGCONT the jobs go on at once, before they can hear of a new leader.
pub fn arm(proxy: &Proxy, places: &[String]) {
    let places = places.iter().filter_map(|place| place.split_once('='));
    let stops: Vec<_> = places
        .map(|(namespace, action)| proxy.stop_at(namespace, Step::Before(action.to_owned().leak())))
        .collect();
    if stops.is_empty() {
        return;
    }
    tokio::spawn(async move {
        join_all(stops.iter().map(|stop| stop.reached())).await;
        println!("frozen");
        // `raise` stops this thread at once. After `kill` it would run on for a moment, and release the jobs
        // too early.
        raise(SIGSTOP).expect("a process may signal itself");
    });
}

//! Members that are down or lag, and clocks that are off.
//!
//! Each member is asked anew, since the age of its last heartbeat would pass for lag or for a wrong clock.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Finding;
use crate::cluster::backend::{Backend, Server, hosts_in};
use crate::core::wire::{Doc, DocBuf};

const ANSWER_WAIT: Duration = Duration::from_secs(2);
/// This is also the default of the balancer's `maxLagSeconds`.
const LAG_MAX_MS: i64 = 10_000;
const CLOCK_LEAD_MAX_MS: i64 = 5000;

#[derive(Default)]
pub struct Survey {
    pub findings: Vec<Finding>,
    pub clocks: Vec<Clock>,
}

pub struct Clock {
    member: String,
    /// The least by which it must be ahead of the proxy's clock. It is negative if it is behind.
    lead_ms: i64,
}

/// `set` names the replica set, as in "shard rs1".
pub async fn survey(backend: &Backend, set: &str) -> Survey {
    // The primary is asked first, so that a slow answer can only make a lag look smaller.
    let Ok(Ok(primary)) = timeout(ANSWER_WAIT, backend.run("admin", raw! { "hello" => 1 })).await else {
        return Survey::default();
    };
    let servers = backend.servers();
    let is_unused = |host: &&str| !servers.iter().any(|own| own.address.eq_ignore_ascii_case(host));
    let unused = Vec::from_iter(hosts_in(primary.doc()).filter(is_unused).map(str::to_owned));
    let (answers, absent) = tokio::join!(
        join_all(servers.iter().map(ask)),
        join_all(unused.iter().map(|host| down(backend, set, host)))
    );
    let mut survey = Survey { findings: absent.into_iter().flatten().collect(), clocks: Vec::new() };
    for (server, answer) in servers.iter().zip(answers) {
        let Some((hello, lead_ms)) = answer else { continue };
        let member = format!("{} of the {set}", server.address);
        survey.findings.extend(lagging(&member, primary.doc(), hello.doc()));
        survey.clocks.push(Clock { member, lead_ms });
    }
    survey
}

/// If several members all differ from the proxy in the same direction, it is the proxy's clock that is named.
pub fn wrong_clocks(clocks: &[Clock]) -> Vec<Finding> {
    let finding = |problem: String, evidence: String| {
        Finding {
        kind: "clock-off",
        ns: None,
        problem,
        evidence,
        cure: "Check the time service on both hosts. Have it correct the wrong clock gradually, since a jump ahead \
               expires TTL documents and sessions early."
            .to_owned(),
    }
    };
    let wrong = Vec::from_iter(clocks.iter().filter(|own| own.lead_ms.abs() > CLOCK_LEAD_MAX_MS));
    let is_shared = clocks.len() > 1
        && wrong.len() == clocks.len()
        && wrong.windows(2).all(|pair| pair[0].lead_ms.signum() == pair[1].lead_ms.signum());
    if let Some(nearest) = wrong.iter().min_by_key(|own| own.lead_ms.abs()).filter(|_| is_shared) {
        let (gap, member) = (gap(-nearest.lead_ms), &nearest.member);
        let evidence =
            format!("It is {gap} that of the member {member}, and no nearer to any other member's.");
        return vec![finding("The clock of this proxy is off.".to_owned(), evidence)];
    }
    let of_member = |own: &Clock| {
        let problem = format!("The clock of the member {} is off.", own.member);
        finding(problem, format!("It is {} this proxy's.", gap(own.lead_ms)))
    };
    wrong.into_iter().map(of_member).collect()
}

/// Gives the member's `hello`, and the lead of its clock.
async fn ask(server: &Arc<Server>) -> Option<(DocBuf, i64)> {
    let sent = bson::DateTime::now().timestamp_millis();
    let hello = timeout(ANSWER_WAIT, server.run("admin", raw! { "hello" => 1 })).await.ok()?.ok()?;
    let lead =
        lead(hello.doc().get("localTime")?.as_millis()?, sent, bson::DateTime::now().timestamp_millis());
    Some((hello, lead))
}

/// The member read its clock at some moment of the round trip, so a slow answer proves no lead.
fn lead(time: i64, sent: i64, received: i64) -> i64 {
    time.saturating_sub(time.max(sent).min(received))
}

fn gap(lead_ms: i64) -> String {
    format!("{} s {}", (lead_ms.abs() + 500) / 1000, if lead_ms > 0 { "ahead of" } else { "behind" })
}

fn lagging(member: &str, primary: Doc, own: Doc) -> Option<Finding> {
    let last_write = |hello: Doc| hello.doc("lastWrite")?.get("lastWriteDate")?.as_millis();
    let lag_ms = last_write(primary)? - last_write(own)?;
    (lag_ms > LAG_MAX_MS).then(|| Finding {
        kind: "lagging-member",
        ns: None,
        problem: format!("The member {member} lags, so reads from it are stale, and moves yield to it."),
        evidence: format!("Its last write is {} s older than the primary's.", lag_ms / 1000),
        cure: "Look at its disk, CPU and log. Restart no other member until it has caught up, since majority writes \
               would then wait for it."
            .to_owned(),
    })
}

/// A member that lags by more than the oplog holds stops being a secondary, and shows up here.
async fn down(backend: &Backend, set: &str, host: &str) -> Option<Finding> {
    let hellos = timeout(ANSWER_WAIT, backend.greet_all(std::iter::once(host))).await.unwrap_or_default();
    let evidence = match hellos.first().map(DocBuf::doc) {
        // It has only just come up, and the monitor is about to notice.
        Some(hello) if hello.flag("secondary") || hello.flag("isWritablePrimary") => return None,
        Some(_) => "It answers, but is neither primary nor secondary, as in an initial sync or a recovery.",
        None => "It doesn't answer this proxy.",
    };
    Some(Finding {
        kind: "member-down",
        ns: None,
        problem: format!("The member {host} of the {set} serves nothing, so the set can spare one member fewer."),
        evidence: evidence.to_owned(),
        cure: "Read its state in `rs.status()` on the primary, and bring it back before you restart any other member."
            .to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_is_no_wrong_clock() {
        assert_eq!([100, 20_000, 60_100].map(|time| lead(time, 100, 60_100)), [0; 3]);
        assert_eq!([0, 60_200].map(|time| lead(time, 100, 60_100)), [-100, 100]);
    }

    #[test]
    fn the_odd_clock_out_is_named() {
        let named = |leads: &[i64]| {
            let clock = |(at, &lead_ms): (usize, &i64)| Clock { member: format!("m{at}"), lead_ms };
            let found = wrong_clocks(&Vec::from_iter(leads.iter().enumerate().map(clock)));
            Vec::from_iter(found.iter().map(|own| format!("{} {}", own.problem, own.evidence))).join(" ")
        };
        assert_eq!(named(&[0, 4000, -4000]), "");
        assert_eq!(
            named(&[0, -60_000]),
            "The clock of the member m1 is off. It is 60 s behind this proxy's."
        );
        assert!(named(&[61_000, 60_000]).starts_with("The clock of this proxy is off. It is 60 s behind"));
        assert_eq!(named(&[60_000, -60_000]).matches("The clock of the member").count(), 2);
    }
}

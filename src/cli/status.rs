//! `shardgate status`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use bson::{Document, doc};
use indicatif::{HumanBytes, HumanCount, HumanDuration};
use serde::{Deserialize, Serialize};
use shardgate::START_GAP;

use super::check::counted;
use super::doubts::{self, InDoubt};
use super::remote::{self, Remote, print_json, printable, say, table};

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub shards: Vec<Shard>,
    /// The name of the replica set that holds the catalog.
    #[serde(default)]
    pub catalog: String,
    pub balancer: Balancer,
    pub collections: Vec<Collection>,
    pub jobs: Vec<Job>,
    /// `None` from a proxy of a release that keeps none.
    pub old_layouts: Option<Vec<OldLayout>>,
    #[serde(default)]
    saved_documents: Vec<Saved>,
    #[serde(default)]
    commits_in_doubt: Vec<InDoubt>,
    #[serde(default)]
    older_proxies: Vec<String>,
}

/// What a proxy can say without the catalog.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct PartialStatus {
    catalog_problem: String,
    shards: Vec<Shard>,
    collections: Vec<Collection>,
    commits_in_doubt: Vec<InDoubt>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OldLayout {
    ns: String,
    key: Document,
    seconds_kept: u64,
    seconds_behind: u64,
    problem: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Saved {
    ns: String,
    documents: u64,
    kind: String,
    problem: String,
    cure: String,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shard {
    pub name: String,
    host: String,
    up: bool,
    #[serde(default)]
    locked_out: bool,
    problem: Option<String>,
    clock_problem: Option<String>,
    pub draining: bool,
    zones: Vec<String>,
    lag_seconds: u64,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Balancer {
    pub on: bool,
    working: bool,
    chunk_bytes: u64,
    window: Option<String>,
    pub in_window: bool,
    max_bytes_per_second: Option<u64>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Collection {
    pub ns: String,
    /// The shard key, or `None` if the collection isn't sharded.
    pub key: Option<Document>,
    pub balanced: bool,
    balanced_by_load: bool,
    shards: Vec<Part>,
    #[serde(default)]
    direct_clients: Vec<String>,
    #[serde(default)]
    allow_direct_clients: bool,
    #[serde(default)]
    colocated_with: Vec<String>,
}

#[derive(Deserialize, Serialize)]
struct Part {
    shard: String,
    chunks: u64,
    jumbo: u64,
    documents: Option<u64>,
    bytes: Option<u64>,
    orphans: Option<u64>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    opid: String,
    desc: String,
    pub ns: String,
    pub step: String,
    pub bytes_copied: u64,
    pub approx_bytes_to_copy: Option<u64>,
}

pub async fn run(args: remote::Args) -> Result<ExitCode> {
    let ask = doc! { "clusterStatus": 1, "allowPartialResults": true };
    let reply: Document = Remote::for_report(&args).await?.admin(ask).await?;
    if reply.contains_key("catalogProblem") {
        let status: PartialStatus = remote::parse(reply)?;
        if args.json {
            print_json(&status)?
        } else {
            say(status.text())?
        }
        // A script must not take the missing jobs and warnings for none.
        bail!("the status is incomplete: {}", printable(&status.catalog_problem));
    }
    let status: Status = remote::parse(reply)?;
    if args.json {
        print_json(&status)?
    } else {
        say(status.text())?
    }
    Ok(ExitCode::SUCCESS)
}

impl PartialStatus {
    fn text(&self) -> String {
        format!(
            "{}\nWithout the catalog, the chunks are as this proxy last knew them, and the balancer, the jobs and any \
             saved documents are not known.",
            tables(&self.shards, &self.collections, &self.commits_in_doubt)
        )
    }
}

impl Status {
    pub async fn read(remote: &Remote) -> Result<Status> {
        remote.admin(doc! { "clusterStatus": 1 }).await
    }

    /// The bytes that a shard has in the collections that the catalog lists.
    pub fn bytes_on(&self, shard: &str) -> u64 {
        bytes_on(&self.collections, shard)
    }

    /// A sentence on why a balanced collection is missing from some shards, if its size is the reason.
    pub fn why_unspread(&self, namespace: &str) -> Option<String> {
        let own = self.collections.iter().find(|own| own.ns == namespace)?;
        let group = self
            .collections
            .iter()
            .filter(|other| other.ns == own.ns || own.colocated_with.contains(&other.ns));
        let bytes: u64 = group.flat_map(|member| &member.shards).filter_map(|part| part.bytes).sum();
        let used =
            Vec::from_iter(own.shards.iter().filter(|part| part.chunks > 0).map(|part| part.shard.as_str()));
        let (open, gap) = (
            self.shards.iter().filter(|shard| !shard.draining).count(),
            self.balancer.chunk_bytes * START_GAP as u64,
        );
        (used.len() < open && bytes < gap * used.len() as u64).then(|| {
            format!(
                " It stays on {} for now: it has {}, and the balancer starts once two shards differ by {}, which is {START_GAP} chunks.",
                used.join(" and "),
                HumanBytes(bytes),
                HumanBytes(gap)
            )
        })
    }

    pub fn balancing(&self) -> String {
        let by_load: Vec<_> = self
            .collections
            .iter()
            .filter(|own| own.balanced_by_load)
            .map(|own| printable(&own.ns))
            .collect();
        let by_load =
            if by_load.is_empty() { String::new() } else { format!(" By load: {}.", by_load.join(", ")) };
        self.balancer.text() + &by_load
    }

    fn text(&self) -> String {
        let job = |job: &Job| {
            let total = job
                .approx_bytes_to_copy
                .map(|total| format!(" of {}", HumanBytes(total)))
                .unwrap_or_default();
            [
                job.desc.clone(),
                job.ns.clone(),
                job.step.clone(),
                format!("{}{total}", HumanBytes(job.bytes_copied)),
                job.opid.clone(),
            ]
        };
        let jobs = (!self.jobs.is_empty()).then(|| {
            format!("\n{}", table(["Job", "On", "Step", "Copied", "Id"], self.jobs.iter().map(job)))
        });
        format!(
            "{}\n{}{}{}{}",
            tables(&self.shards, &self.collections, &self.commits_in_doubt),
            if self.catalog.is_empty() {
                String::new()
            } else {
                format!("The catalog is on {}.\n", printable(&self.catalog))
            },
            self.balancing(),
            jobs.unwrap_or_default(),
            self.warnings()
        )
    }

    fn warnings(&self) -> String {
        let saved = |Saved { ns, documents, problem, cure, .. }: &Saved| {
            format!("{ns} has {}. {problem} {cure}", counted(*documents, "saved document"))
        };
        let older = (!self.older_proxies.is_empty()).then(|| {
            format!(
                "No transaction can write on several shards until these older proxies are upgraded or stopped: {}.",
                self.older_proxies.join(", ")
            )
        });
        let direct = self.collections.iter().filter_map(Collection::direct_use);
        direct
            .chain(self.old_layouts.iter().flatten().map(OldLayout::text))
            .chain(older)
            .chain(self.saved_documents.iter().map(saved))
            .map(|line| format!("\n{}", printable(&line)))
            .collect()
    }
}

/// The shards, their problems, the commits in doubt and the collections.
fn tables(shards: &[Shard], collections: &[Collection], doubts: &[InDoubt]) -> String {
    let shard = |shard: &Shard| {
        let state = match (shard.up, shard.draining) {
            (false, _) if shard.locked_out => "LOCKED OUT".to_owned(),
            (false, _) => "DOWN".to_owned(),
            (true, true) => "draining".to_owned(),
            (true, false) if shard.lag_seconds > 2 => format!("up, {} s of lag", shard.lag_seconds),
            (true, false) => "up".to_owned(),
        };
        [
            shard.name.clone(),
            state,
            if shard.up {
                HumanBytes(bytes_on(collections, &shard.name)).to_string()
            } else {
                "?".to_owned()
            },
            shard.zones.join(", "),
            shard.host.clone(),
        ]
    };
    let states = table(["Shard", "State", "Sharded data", "Zones", "Members"], shards.iter().map(shard));
    let problems = shards.iter().flat_map(|shard| {
        let problems = shard.problem.iter().chain(&shard.clock_problem);
        problems.map(|problem| printable(&format!("{}: {problem}", shard.name)))
    });
    let problems: String = problems.chain(doubts::text(doubts)).map(|text| text + "\n").collect();
    let collections = match collections.is_empty() {
        true => "No collection is sharded.".to_owned(),
        false => table(
            ["Collection", "Key", "Shard", "Chunks", "Documents", "Size", "Orphans"],
            collections.iter().flat_map(Collection::rows),
        )
        .to_string(),
    };
    format!("{states}\n{problems}{collections}")
}

fn bytes_on(collections: &[Collection], shard: &str) -> u64 {
    let parts = collections.iter().flat_map(|collection| &collection.shards);
    parts.filter(|part| part.shard == shard).filter_map(|part| part.bytes).sum()
}

impl Collection {
    pub fn direct_use(&self) -> Option<String> {
        let (ns, clients) = (&self.ns, self.direct_clients.join("; "));
        if self.allow_direct_clients {
            return Some(format!("{ns} moves in spite of direct clients, and none is looked for."));
        }
        (!clients.is_empty())
            .then(|| format!("{ns} doesn't move while it is used around the proxy: {clients}."))
    }

    fn rows(&self) -> Vec<[String; 7]> {
        let key = self.key.as_ref().map_or_else(|| "not sharded".to_owned(), Document::to_string);
        let key = if self.colocated_with.is_empty() {
            key
        } else {
            format!("{key}, with {}", self.colocated_with.join(", "))
        };
        let key = if self.balanced { key } else { format!("{key}, not balanced") };
        let count =
            |count: Option<u64>| count.map_or_else(|| "?".to_owned(), |count| HumanCount(count).to_string());
        let mut heads = [(self.ns.clone(), key)].into_iter();
        let row = |part: &Part| {
            let (name, key) = heads.next().unwrap_or_default();
            let chunks = if part.jumbo > 0 {
                format!("{} ({} jumbo)", part.chunks, part.jumbo)
            } else {
                part.chunks.to_string()
            };
            let size = part.bytes.map_or_else(|| "?".to_owned(), |bytes| HumanBytes(bytes).to_string());
            [name, key, part.shard.clone(), chunks, count(part.documents), size, count(part.orphans)]
        };
        self.shards.iter().map(row).collect()
    }
}

impl OldLayout {
    fn text(&self) -> String {
        let OldLayout { ns, key, seconds_behind, .. } = self;
        let kept = HumanDuration(Duration::from_secs(self.seconds_kept));
        let outlook = match &self.problem {
            Some(problem) => format!("Its last try to catch up failed: {problem}"),
            None => format!("{ns} isn't balanced until `shardgate reshard {ns} --undo` or `--release`."),
        };
        format!(
            "The old layout of {ns}, by {key}, has been kept for {kept}, and is {seconds_behind} s behind. {outlook}"
        )
    }
}

impl Balancer {
    pub fn text(&self) -> String {
        let state = match (self.on, self.in_window, self.working) {
            (false, _, _) => "stopped",
            (true, false, _) => "on, and waits for its window",
            (true, true, true) => "on, and at work",
            (true, true, false) => "on, and idle",
        };
        let window = self.window.as_ref().map(|window| format!(" Window: {window}.")).unwrap_or_default();
        let rate = self
            .max_bytes_per_second
            .map(|rate| format!(" Limit: {}/s.", HumanBytes(rate)))
            .unwrap_or_default();
        format!("The balancer is {state}. Chunk size: {}.{window}{rate}", HumanBytes(self.chunk_bytes))
    }
}

//! An update of many documents, as implicit transactions of a page of them each.

use super::super::sender::Sender;
use super::super::sender::identity;
use super::attempt::{Attempt, Outcome, Patience, is_too_large};
use crate::cluster::session::{Caller, Settled};
use crate::core::command::Command;
use crate::core::error::{Error, Result};
use crate::core::plan::{MergeSpec, Part, Route, merge_order};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, List};
use crate::server::cursor::Stream;

const PAGE: usize = 200;

struct Pages<'a> {
    attempt: &'a Attempt<'a>,
    sender: &'a Sender<'a>,
    statement: Doc<'a>,
    matched: i64,
    modified: i64,
    /// The last reply, or the first with a write concern error.
    last: DocBuf,
}

/// Runs the statement at this position. As on one replica set, an error leaves the earlier documents changed.
pub async fn run(attempt: &Attempt<'_>, sender: &Sender<'_>, index: usize) -> Result<DocBuf> {
    let statement = sender.plan.statements[index].doc;
    let mut pages = Pages { attempt, sender, statement, matched: 0, modified: 0, last: raw! {} };
    let error = pages.run(&sender.plan.statements[index].route).await?;
    let mut reply = raw! { "n" => pages.matched, "nModified" => pages.modified }.into_builder();
    reply.put("writeErrors", error.map(|error| list![error.to_write_error(0)]));
    Ok(reply.extend(pages.last.doc().without(&["n", "nModified"]).finish().doc()).finish())
}

impl Pages<'_> {
    /// The inner error is the statement's.
    async fn run(&mut self, route: &Route) -> Result<Option<Error>> {
        let filters = match route {
            // Under a collation, a page's filter could match the documents of another.
            _ if self.statement.has("collation") => Vec::new(),
            Route::Owner(shard) => vec![(*shard, self.statement.doc("q").unwrap_or(Doc::EMPTY))],
            Route::Each(parts) => filters_of(parts),
            Route::Search(search) => filters_of(&search.parts),
            _ => Vec::new(),
        };
        // A write acts on the primary's latest data, whatever the read concern.
        let local = raw! { "level" => "local" };
        let command =
            Command { read_concern: Some(local.doc()), read_preference: None, ..*self.sender.caller.command };
        let (caller, mut page, mut is_paged) =
            (&Caller { command: &command, ..*self.sender.caller }, Vec::new(), false);
        if !filters.is_empty() {
            let mut stream = match self.open(caller, &filters).await {
                // The statement itself gives the error for a bad filter, and needs no right to read.
                Err(error) if error.is_from_shard() && !error.is_transient() => {
                    return self.update(self.statement).await;
                }
                stream => stream?,
            };
            loop {
                let (batch, is_last) = stream.next(caller, Some(PAGE)).await?;
                let batch = batch.into_doc();
                page.extend(batch.doc().docs().map(|found| identity(self.sender, found, true)));
                if page.len() >= PAGE {
                    is_paged = true;
                    if let Some(error) = self.update_page(&std::mem::take(&mut page)).await? {
                        stream.kill().await;
                        return Ok(Some(error));
                    }
                }
                if is_last {
                    break;
                }
            }
        }
        if !is_paged {
            match self.update(self.statement).await? {
                Some(error) if is_too_large(&error) && page.len() > 1 => {}
                outcome => return Ok(outcome),
            }
        }
        match self.update_page(&page).await? {
            // Others have changed all the matches meanwhile.
            None if self.matched == 0 && self.statement.flag("upsert") => self.update(self.statement).await,
            outcome => Ok(outcome),
        }
    }

    /// No update changes an `_id`, so in that order no document comes twice, even if it changes shards.
    async fn open(&self, caller: &Caller<'_>, filters: &[(ShardId, Doc<'_>)]) -> Result<Stream> {
        let (pattern, sort) = (&self.sender.plan.collection.pattern, raw! { "_id" => 1 });
        let (descending, projection) =
            merge_order(Some(sort.doc()), false, Doc::EMPTY, Some(pattern.projection().doc()));
        let find = |&(shard, filter): &(ShardId, Doc)| {
            let find = raw! {
                "find" => caller.command.subject, "filter" => filter, "projection" => &projection, "sort" => &sort,
                "hint" => self.statement.get("hint"), "let" => caller.command.body.get("let"), "batchSize" => PAGE as i64,
                "readConcern" => caller.command.read_concern,
            };
            (shard, caller.command.derive(find).finish())
        };
        let finds = Vec::from_iter(filters.iter().map(find));
        Stream::open(caller, &finds, MergeSpec { descending, ..MergeSpec::default() }, false).await
    }

    async fn update_page(&mut self, page: &[DocBuf]) -> Result<Option<Error>> {
        let mut left = Vec::from_iter(Some(page).filter(|page| !page.is_empty()));
        while let Some(part) = left.pop() {
            let among = raw! { "$or" => part.iter().collect::<List>() };
            let statement =
                self.sender.narrowed(self.statement.without(&["upsert"]).finish().doc(), among.doc());
            match self.update(statement.doc()).await? {
                Some(error) if part.len() > 1 && is_too_large(&error) => {
                    let (first, second) = part.split_at(part.len() / 2);
                    left.extend([second, first]);
                }
                None => {}
                error => return Ok(error),
            }
        }
        Ok(None)
    }

    async fn update(&mut self, statement: Doc<'_>) -> Result<Option<Error>> {
        let mut patience = Patience::new(self.sender.caller)?;
        let seal = |reply: Option<DocBuf>| Ok(Settled { count: 1, reply: reply.unwrap_or_default() });
        let reply = loop {
            match self.attempt.run(&[statement], seal).await? {
                Outcome::Committed(settled) => break settled.reply,
                Outcome::Failed(_, error) => return Ok(Some(error)),
                Outcome::Conflicted(error) => patience.wait(self.sender.caller, error).await?,
                Outcome::Repeated => {
                    return Err(Error::internal("an update of many documents has a receipt"));
                }
            }
        };
        self.matched += reply.doc().int("n").unwrap_or(0);
        self.modified += reply.doc().int("nModified").unwrap_or(0);
        if !self.last.doc().has("writeConcernError") {
            self.last = reply;
        }
        Ok(None)
    }
}

fn filters_of(parts: &[Part]) -> Vec<(ShardId, Doc<'_>)> {
    parts.iter().map(|part| (part.shard, part.filter.doc())).collect()
}

//! Asks a shard for what a plan couldn't know, before any part of it runs.

use crate::cluster::session::{Caller, Purpose};
use crate::core::error::Result;
use crate::core::plan::{NOW, Preparation};
use crate::core::wire::{Builder, Doc, DocBuf};

/// Returns the plan's options, completed with the collection's collation and the values of the `let`
/// variables.
pub async fn options(caller: &Caller<'_>, preparation: &Preparation, mut options: DocBuf) -> Result<DocBuf> {
    let ask = async |caller: Caller<'_>, command: DocBuf| {
        let mut command = command.doc().without(&[]);
        command.put("$db", caller.command.database).put("$readPreference", caller.command.read_preference);
        caller.ask(preparation.shard, command.finish().doc(), Purpose::Read).await
    };
    if let Some(check) = &preparation.check {
        ask(*caller, check.clone()).await?;
    }
    if let Some(name) = &preparation.collation_of {
        let reply =
            ask(caller.elevated(), raw! { "listCollections" => 1, "filter" => raw! { "name" => name } })
                .await?;
        let default = first(&reply).doc("options").and_then(|options| options.doc("collation"));
        options = options.doc().with("collation", default.unwrap_or(raw! { "locale" => "simple" }.doc()));
    }
    if let Some(variables) = &preparation.variables {
        let mut reading = Builder::new();
        reading.put(NOW, "$$NOW");
        for variable in variables.doc() {
            reading.put(variable.name, format!("$${}", String::from_utf8_lossy(variable.name)));
        }
        let reading = reading.finish();
        let command = raw! {
            "aggregate" => 1, "pipeline" => list![raw! { "$documents" => list![raw! {}] }, raw! { "$project" => &reading }],
            "let" => variables, "collation" => options.doc().get("collation"), "cursor" => raw! {},
        };
        let reply = ask(*caller, command).await?;
        let mut settled = Builder::new();
        for variable in reading.doc() {
            match first(&reply).get(variable.name) {
                Some(value) => settled.put(variable.name, raw! { "$literal" => value }),
                None => settled.put(variable.name, "$$REMOVE"),
            };
        }
        options = options.doc().with("let", settled.finish());
    }
    Ok(options)
}

fn first(reply: &DocBuf) -> Doc<'_> {
    reply.doc().cursor_batch().docs().next().unwrap_or(Doc::EMPTY)
}

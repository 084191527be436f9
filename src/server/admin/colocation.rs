//! `setColocation`, and the option `colocateWith` of other commands.

use super::preview::Preview;
use super::request::Request;
use crate::cluster::auth::User;
use crate::cluster::jobs::size_of;
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::key::KeyPattern;
use crate::core::routing::{Collection, Namespace, colocation};
use crate::core::task::Task;
use crate::core::wire::{DocBuf, Value};

const OPTION: &str = "colocateWith";

/// A group moves as one, so joining it takes the right to shard the other collection too.
pub fn authorize(command: &Command, user: Option<&User>) -> Result<()> {
    let model = command.body.str(OPTION).map(Namespace::parse).transpose()?;
    match user.zip(model) {
        Some((user, model)) if !user.privileges.load().allow_on("enableSharding", &model) => Err(Error::new(
            Code::UNAUTHORIZED,
            format!("{OPTION} needs the action enableSharding on {model}"),
        )),
        _ => Ok(()),
    }
}

impl Request<'_> {
    pub(super) async fn set_colocation(&self) -> Result<DocBuf> {
        let own = self.sharded()?;
        if !self.body.has(OPTION) {
            let cure =
                format!("setColocation needs {OPTION}: another collection, or null to leave the group");
            return Err(Error::new(Code::BAD_VALUE, cure));
        }
        let model = self.model(own.namespace(), &own.pattern)?;
        model
            .map(|model| colocation::check_zones(&self.table, model, own.namespace(), &own.pattern))
            .transpose()?;
        if !self.is_dry_run() {
            let with = model.map(|model| model.namespace().clone());
            return self.job(own.namespace().clone(), Task::Colocate { with }).await;
        }
        let mut preview = Preview::default();
        for shard in own.chunks.owners().iter() {
            let Some(model) = model else { break };
            let bytes = size_of(&*self.cluster.backend(shard)?, own.namespace()).await?.bytes;
            let held = own.chunks.all().filter(|chunk| chunk.shard == shard);
            let homes = Vec::from_iter(
                held.flat_map(|chunk| model.chunks.within(&chunk.range)).map(|chunk| chunk.shard),
            );
            for home in homes.iter().filter(|home| **home != shard) {
                let (from, to) = (self.table.shard_name(shard), self.table.shard_name(*home));
                preview.add_named(own.namespace(), Some(from), to, bytes / homes.len() as i64);
            }
        }
        Ok(preview.reply())
    }

    /// The collection that `colocateWith` names, if the key fits it.
    pub(super) fn model(&self, namespace: &Namespace, key: &KeyPattern) -> Result<Option<&Collection>> {
        let with = self.optional(OPTION, Value::as_str)?.map(Namespace::parse).transpose()?;
        let others = ["numInitialChunks", "presplitHashedZones", "zones", "shardDistribution"];
        if let Some(other) =
            others.iter().find(|name| with.is_some() && self.body.get(name).is_some_and(Value::is_truthy))
        {
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                format!("{OPTION} decides the chunks and zones; leave out {other}"),
            ));
        }
        with.map(|with| colocation::model(&self.table, namespace, key, &with)).transpose()
    }

    /// Has a collection join the model's group, once the job that gave `reply` has given it its key.
    pub(super) async fn then_colocate(
        &self,
        reply: DocBuf,
        namespace: Namespace,
        model: Option<&Collection>,
    ) -> Result<DocBuf> {
        if let Some(model) = model.filter(|_| reply.doc().flag("ok")) {
            let task = Task::Colocate { with: Some(model.namespace().clone()) };
            if let Err(error) = succeeded(self.job(namespace.clone(), task).await?) {
                let cause = format!("{namespace} has its key, but isn't co-located yet: {error}");
                return Err(Error::new(
                    Code::OPERATION_FAILED,
                    format!("{cause}; run setColocation to finish"),
                ));
            }
        }
        Ok(reply)
    }
}

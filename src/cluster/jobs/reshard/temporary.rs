//! Chooses the chunks of a temporary resharding collection, and makes it on its shards.

use bson::Uuid;
use futures_util::future::try_join_all;

use super::super::collections::{Listed, as_spec, create_indexes, indexes, key_of};
use super::super::fencing_token::{FencedSession, Role};
use super::super::key_index::{check_format, check_unique_indexes};
use super::super::{KeyIndex, Size, size_of};
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyPattern};
use crate::core::routing::index::global_among;
use crate::core::routing::layout::{self, Layout};
use crate::core::routing::zones::Zones;
use crate::core::routing::{Collection, Marks, ShardId, Table};
use crate::core::task::ReshardSpec;
use crate::core::wire::List;

const SAMPLES_PER_CHUNK: usize = 20;
/// This many samples give each of a few shards its share within some percent.
const SAMPLES_MIN: usize = 2000;

pub struct Plan {
    pub pattern: KeyPattern,
    pub layout: Layout,
    pub marks: Marks,
    /// The size of the whole collection.
    pub size: Size,
    /// New keys, drawn evenly from all documents.
    pub sample: Vec<Key>,
}

/// Refuses what can be known to fail, and changes nothing.
pub async fn plan(
    cluster: &Cluster,
    table: &Table,
    original: &Collection,
    spec: &ReshardSpec,
) -> Result<Plan> {
    let (namespace, pattern) =
        (original.namespace(), KeyPattern::parse(spec.key.doc()).map_err(Error::internal)?);
    let primary = cluster.backend(table.primary(namespace.database()))?;
    let existing = indexes(&primary, namespace).await?;
    check_unique_indexes(&existing, &pattern)?;
    check_format(table, &global_among(&existing, &pattern))?;
    let zones = match &spec.zones {
        Some(zones) => Zones::new(zones, &pattern)?,
        None => Zones::new(table.zones_of(namespace), &pattern).map_err(|_| {
            let cause = format!(
                "the zones of {namespace} don't fit the new key; give new ones, or [] for none, in zones or with --zones"
            );
            Error::new(Code::BAD_VALUE, cause)
        })?,
    };
    let mut shards = table.shards().to_vec();
    shards.retain(|shard| !shard.draining && (spec.shards.is_empty() || spec.shards.contains(&shard.number)));
    let count = spec.chunks.map_or(shards.len(), |count| count as usize);
    let (size, sample) =
        sample(cluster, original, &pattern, (count * SAMPLES_PER_CHUNK).max(SAMPLES_MIN)).await?;
    let whole = pattern.full_range();
    let layout = if spec.ranges.is_empty() {
        let cuts = match pattern.fields()[0].hashed {
            true => layout::hash_cuts(&pattern, &whole.min, count),
            false => layout::sample_cuts(sample.clone(), count),
        };
        layout::deal(&pattern, cuts, &zones, &shards)?
    } else {
        let cuts =
            spec.ranges[1..].iter().map(|(min, _)| pattern.parse_bound(min.doc()).map_err(Error::internal));
        let ranges = whole.cut_at(&cuts.collect::<Result<Vec<_>>>()?);
        ranges.into_iter().zip(spec.ranges.iter().map(|(_, shard)| *shard)).collect()
    };
    Ok(Plan { pattern, layout, marks: Marks::chosen(), size, sample })
}

async fn sample(
    cluster: &Cluster,
    original: &Collection,
    pattern: &KeyPattern,
    count: usize,
) -> Result<(Size, Vec<Key>)> {
    let (namespace, owners) = (original.namespace(), original.chunks.owners());
    let backends = owners.iter().map(|shard| cluster.backend(shard)).collect::<Result<Vec<_>>>()?;
    let sizes = try_join_all(backends.iter().map(|backend| size_of(backend, namespace))).await?;
    let (total, mut keys): (Size, _) = (sizes.iter().copied().sum(), Vec::new());
    for (backend, size) in backends.iter().zip(sizes) {
        let share = (count as i64 * size.documents / total.documents.max(1)).max(1);
        let stages = list![
            raw! { "$sample" => raw! { "size" => share } },
            raw! { "$project" => pattern.projection() }
        ];
        let command =
            raw! { "aggregate" => namespace.collection(), "pipeline" => stages, "cursor" => raw! {} };
        for document in backend.read(namespace.database(), command).await? {
            keys.push(key_of(pattern, document.doc(), backend)?);
        }
    }
    Ok((total, keys))
}

/// Makes the temporary collection with the original's options and indexes, and an index for the new key.
pub async fn create(
    cluster: &Cluster,
    original: &Collection,
    temporary: &Collection,
) -> Result<Vec<(ShardId, Uuid)>> {
    let (primary, name) = (original.record.shard_copies[0].shard, temporary.namespace());
    let source = cluster.backend(primary)?;
    let (model, existing) = tokio::try_join!(
        Listed::existing(&source, original.namespace()),
        indexes(&source, original.namespace())
    )?;
    let copies = existing.iter().filter(|index| index.doc().str("name") != Some("_id_"));
    let mut specs: List = copies.map(|index| as_spec(index.doc())).collect();
    if KeyIndex::among(&existing, name, &temporary.pattern).is_none() {
        specs.push(KeyIndex::spec(&temporary.pattern, false, &existing));
    }
    let make = async |shard| {
        let backend = cluster.backend(shard)?;
        // It is made under the fencing token, or a paused leader could make it again after it has been
        // discarded.
        let mut session =
            FencedSession::claim(backend.clone(), temporary, Role::Copy, temporary.record.version).await?;
        let mut create = raw! { "create" => name.collection(), "readConcern" => raw! { "level" => "local" } }
            .doc()
            .without(&[]);
        session.run(create.extend(model.options()).finish(), &[]).await?;
        session.commit().await?;
        let uuid = Listed::existing(&backend, name).await?.uuid()?;
        create_indexes(&backend, name, uuid, specs.clone()).await.and(Ok((shard, uuid)))
    };
    let others: Vec<ShardId> = temporary.chunks.owners().iter().filter(|&shard| shard != primary).collect();
    try_join_all([primary].into_iter().chain(others).map(make)).await
}

//! What a collection needs in order to share the chunks of another.

use bson::oid::ObjectId;

use super::records::{Bounds, CATALOG_FORMAT, ZoneRecord};
use super::zones::Zones;
use super::{Collection, Namespace, Table};
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyPattern;

/// Gives the collection `with`, if `namespace` can be co-located with it under this key.
pub fn model<'t>(
    table: &'t Table,
    namespace: &Namespace,
    key: &KeyPattern,
    with: &Namespace,
) -> Result<&'t Collection> {
    let refusal = |cause: String| {
        Error::new(Code::INVALID_OPTIONS, format!("{namespace} can't be co-located with {with}: {cause}"))
    };
    let Some(model) = table.collection(with).filter(|own| !own.record.unsplittable) else {
        return Err(Error::new(
            Code::NOT_SHARDED,
            format!("{with} is not sharded; run shardCollection on it first"),
        ));
    };
    if table.format < CATALOG_FORMAT {
        return Err(refusal(
            "some proxies are older; upgrade or stop those that `shardgate status` lists".to_owned(),
        ));
    }
    if with == namespace || with.database() != namespace.database() {
        return Err(refusal("name another collection of the same database".to_owned()));
    }
    if !key.is_shaped_like(&model.pattern) {
        let cure = "give a key with as many fields, and hashed in the same place";
        return Err(refusal(format!("its key is {:?}; {cure}", model.pattern.doc())));
    }
    Ok(model)
}

/// The model's zones, as those of another collection.
pub fn zones_like(
    table: &Table,
    model: &Collection,
    namespace: &Namespace,
    key: &KeyPattern,
) -> Vec<ZoneRecord> {
    let copy = |zone: &ZoneRecord| {
        let Bounds { min, max } = Bounds { min: zone.min.clone(), max: zone.max.clone() }.under(key);
        ZoneRecord { id: ObjectId::new(), ns: namespace.clone(), min, max, tag: zone.tag.clone() }
    };
    table.zones_of(model.namespace()).map(copy).collect()
}

/// Fails if the collection has a zone that the model lacks, since joining would take its documents out of it.
pub fn check_zones(table: &Table, model: &Collection, namespace: &Namespace, key: &KeyPattern) -> Result<()> {
    let theirs = Zones::new(table.zones_of(model.namespace()), &model.pattern)?;
    let own = Zones::new(table.zones_of(namespace), key)?;
    match own.all().iter().find(|zone| !theirs.all().contains(zone)) {
        None => Ok(()),
        Some((_, tag)) => Err(Error::new(
            Code::INVALID_OPTIONS,
            format!(
                "{namespace} has a range in the zone {tag:?} that {0} lacks, and a group shares its zones; give {0} that range first",
                model.namespace()
            ),
        )),
    }
}

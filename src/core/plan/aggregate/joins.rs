//! Points joins at copies of what the merging shard doesn't have.

use super::compose::Composer;
use super::fields::trimming;
use super::flow::{Joined, Narrowing, ROW_FIELD, in_order, joined_name, unwrapping};
use super::hidden::keep_metadata;
use super::lookup::required_equalities;
use super::stage::{self, field_path, filter, is_plain_path, mentions, name, operand, pipeline, root, spec};
use crate::core::command::mistyped;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::{Builder, Doc, DocBuf, Value};

/// Where in a merge part a stage is.
#[derive(Clone, Default)]
pub struct Scope {
    /// The variables that the enclosing `$lookup` stages define.
    variables: Vec<Vec<u8>>,
    /// The stage is inside a `$lookup`, and so runs again for each document.
    is_repeated: bool,
    is_in_facet: bool,
    /// The stage is the first of its merge part, so the proxy sees its input.
    is_first: bool,
}

impl Scope {
    pub fn outermost(is_first: bool) -> Self {
        Scope { is_first, ..Scope::default() }
    }

    /// Whether the stage may give another result each time the enclosing `$lookup` runs it.
    fn varies(&self, stage: Doc) -> bool {
        let is_variable = |text: &[u8]| {
            text.strip_prefix(b"$$").is_some_and(|used| self.variables.iter().any(|own| own == root(used)))
        };
        self.is_repeated && (stage::is_random(stage) || mentions(stage, &is_variable))
    }
}

/// Whether a stage is a join by equality with a field of its input.
pub fn narrows(stage: &DocBuf) -> bool {
    let inner = spec(stage).get("pipeline").and_then(stage::stages).unwrap_or_default();
    stage::is_lookup(stage)
        && (spec(stage).has("localField")
            || spec(stage).has("startWith")
            || inner.iter().any(|stage| equality(stage).is_some()))
}

impl Composer<'_, '_, '_> {
    /// The stages that stand for `stage` in a merge part. What they read is added to `joined`.
    pub fn rewrite(
        &mut self,
        stage: &DocBuf,
        scope: &Scope,
        joined: &mut Vec<Joined>,
    ) -> Result<Vec<DocBuf>> {
        if self.merger_has_all_for(stage)? {
            return Ok(vec![stage.clone()]);
        }
        let (name, spec) = (name(stage), spec(stage));
        if spec
            .iter()
            .enumerate()
            .any(|(at, field)| spec.iter().take(at).any(|other| other.name == field.name))
        {
            return Err(Error::new(Code::FAILED_TO_PARSE, format!("{name} has a field twice; remove one")));
        }
        let changed = match name {
            "$facet" => self.facet(spec, scope, joined)?,
            "$unionWith" if spec.is_empty() => {
                self.join(raw! { "coll" => operand(stage) }.doc(), "coll", scope, joined)?
            }
            "$unionWith" => self.join(spec, "coll", scope, joined)?,
            "$lookup" => {
                let mut scope = Scope { is_repeated: true, ..scope.clone() };
                scope
                    .variables
                    .extend(spec.doc("let").into_iter().flatten().map(|field| field.name.to_vec()));
                self.join(spec, "from", &scope, joined)?
            }
            "$graphLookup" => return self.graph_lookup(spec, scope, joined),
            "" => {
                let message = "a pipeline stage must have exactly one field";
                return Err(Error::new(Code(40323, "Location40323"), message));
            }
            _ => {
                let message = format!("{name} can't read from several shards; join outside of it");
                return Err(Error::unsupported(message));
            }
        };
        Ok(vec![raw! { name => changed }])
    }

    fn rewrite_all(
        &mut self,
        stages: &[DocBuf],
        scope: &Scope,
        joined: &mut Vec<Joined>,
    ) -> Result<Vec<DocBuf>> {
        let scope = Scope { is_first: false, ..scope.clone() };
        let each = self.nested(|composer| {
            stages.iter().map(|stage| composer.rewrite(stage, &scope, joined)).collect::<Result<Vec<_>>>()
        })?;
        Ok(each.concat())
    }

    fn facet(&mut self, facets: Doc, scope: &Scope, joined: &mut Vec<Joined>) -> Result<DocBuf> {
        let (mut changed, scope) = (Builder::new(), Scope { is_in_facet: true, ..scope.clone() });
        for facet in facets {
            match stage::stages(facet.value) {
                Some(stages) => {
                    changed.put(facet.name, pipeline(&self.rewrite_all(&stages, &scope, joined)?))
                }
                None => changed.put(facet.name, facet.value),
            };
        }
        Ok(changed.finish())
    }

    /// Rewrites a `$lookup` or a `$unionWith`, whose field `source` names the collection.
    fn join(&mut self, spec: Doc, source: &str, scope: &Scope, joined: &mut Vec<Joined>) -> Result<DocBuf> {
        let stages =
            spec.get("pipeline").map(|stages| stage::stages(stages).ok_or_else(|| mistyped("pipeline")));
        let stages = stages.transpose()?;
        let from = spec.get(source).map(|from| self.joined_namespace(from)).transpose()?;
        let from = match from {
            Some(from) if !self.merger_has(&from)? => from,
            _ => {
                let stages = self.rewrite_all(&stages.unwrap_or_default(), scope, joined)?;
                return Ok(spec.with("pipeline", pipeline(&stages)));
            }
        };
        let foreign = spec.str("foreignField");
        if source == "from" && stages.is_none() && (spec.has("let") || foreign.is_none()) {
            let message = "$lookup needs a pipeline, or else localField and foreignField without let";
            return Err(Error::new(Code::FAILED_TO_PARSE, message));
        }
        // What is the same for every input document runs once, where the data is.
        let stages = stages.unwrap_or_default();
        let is_fixed =
            |stage: &&DocBuf| !scope.varies(stage.doc()) && (foreign.is_none() || filter(stage).is_some());
        let (fixed, rest) = stages.split_at(stages.iter().take_while(is_fixed).count());
        refuse_search(rest.first().filter(|_| fixed.is_empty()), &from)?;
        let is_ordered =
            self.planner.table.view(&from).is_some() || fixed.iter().any(|stage| filter(stage).is_none());
        let (saving, rest) = keep_metadata(rest);
        let equal = rest.first().and_then(equality).filter(|_| foreign.is_none());
        let searched = foreign.filter(|path| is_plain_path(path)).or(equal.map(|(path, _)| path));
        let trim = trimming(&rest, foreign);
        let fixed = [fixed, &saving, trim.as_slice()].concat();
        let flow = self.nested(|composer| composer.flow(&from, &fixed, Doc::EMPTY))?;

        let local = match equal {
            Some((_, variable)) => {
                spec.doc("let").and_then(|given| field_path(given.get(variable.get(2..)?)?))
            }
            None => spec.str("localField").filter(|path| is_plain_path(path)),
        };
        let narrowing = local.zip(searched).filter(|_| scope.is_first && flow.can_be_filtered());
        let narrowing = narrowing.map(|(local, foreign)| Narrowing {
            local: local.to_owned(),
            foreign: foreign.to_owned(),
            is_expression: equal.is_some(),
        });
        let spec = spec.with(source, joined_name(joined.len()));
        let (index, is_repeated) = (searched.map(held_path), scope.is_repeated);
        joined.push(Joined { flow, index, narrowing, is_repeated, needs_collection: scope.is_in_facet });

        let search = equal.map(|(path, variable)| {
            raw! { "$match" => raw! { "$expr" => raw! { "$eq" => list![format!("${}", held_path(path)), variable] } } }
        });
        let mut stages = list![search, is_ordered.then(in_order), unwrapping()];
        stages.extend(self.rewrite_all(&rest, scope, joined)?);
        Ok(with_held_path(spec.doc(), "foreignField").doc().with("pipeline", stages))
    }

    /// Rewrites a `$graphLookup` to walk the wrapped copies, and adds a `$set` that unwraps what it finds.
    fn graph_lookup(&mut self, spec: Doc, scope: &Scope, joined: &mut Vec<Joined>) -> Result<Vec<DocBuf>> {
        let from = self.joined_namespace(spec.get("from").unwrap_or(Value::NULL))?;
        let restriction = spec.doc("restrictSearchWithMatch");
        if restriction.is_some_and(|filter| scope.varies(filter)) {
            return Err(Error::unsupported(format!(
                "restrictSearchWithMatch can't use the variables of a $lookup when {from} is on other shards; \
                 filter the result instead"
            )));
        }
        let stages = restriction.map(|filter| raw! { "$match" => filter });
        let flow = self.nested(|composer| composer.flow(&from, stages.as_slice(), Doc::EMPTY))?;
        let mut changed = spec.with("from", joined_name(joined.len()));
        let index = spec.str("connectToField").filter(|path| is_plain_path(path)).map(held_path);
        joined.push(Joined { flow, index, narrowing: None, is_repeated: true, needs_collection: true });
        if restriction.is_some() {
            changed = changed.doc().without(&["restrictSearchWithMatch"]).finish();
        }
        for field in ["connectFromField", "connectToField", "depthField"] {
            changed = with_held_path(changed.doc(), field);
        }
        let output = spec.str("as").filter(|path| !path.contains('\0'));
        let unwrap = output.map(|path| raw! { "$set" => raw! { path => format!("${path}.{ROW_FIELD}") } });
        Ok([raw! { "$graphLookup" => changed }].into_iter().chain(unwrap).collect())
    }

    fn joined_namespace(&self, from: Value) -> Result<Namespace> {
        let name = from.as_str().ok_or_else(|| {
            Error::new(
                Code::FAILED_TO_PARSE,
                "a join must name a collection of the same database, as a string",
            )
        })?;
        Ok(Namespace::new(self.planner.command.database, name))
    }
}

/// Refuses `$text` and `$geoNear` on a temporary copy of a collection, which has no index for them.
fn refuse_search(first: Option<&DocBuf>, from: &Namespace) -> Result<()> {
    let searches = |stage: &&DocBuf| {
        name(stage) == "$geoNear"
            || filter(stage).is_some_and(|filter| mentions(filter, &|text| text == b"$text"))
    };
    first.filter(searches).map_or(Ok(()), |_| {
        Err(Error::unsupported(format!(
            "a $geoNear or $text that depends on the joining document is not supported when {from} is on other \
             shards; search first, and compare with the document in a later stage"
        )))
    })
}

/// The path and the variable, if a `$match` requires them to be equal.
fn equality(stage: &DocBuf) -> Option<(&str, &str)> {
    required_equalities(filter(stage)?).first().copied()
}

fn held_path(path: &str) -> String {
    format!("{ROW_FIELD}.{path}")
}

fn with_held_path(spec: Doc, field: &str) -> DocBuf {
    spec.str(field).map_or(spec.to_buf(), |path| spec.with(field, held_path(path)))
}

//! Finds a value in Git that feeds clusters which must not move together. One commit would upgrade them all.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::diagnostics::{DiagnosticCollector, FieldPath};
use crate::{
    config::{
        attempt_spec::render_driver,
        fleet::{Cluster, Rollout},
    },
    domain::{
        spec::{fleet::Limit, rollout::Member},
        types::{
            names::{ClusterName, short_list},
            version::Version,
            wait::{Reason, Wait},
        },
    },
    drivers::SharedValue,
    schema::yaml_field::DocumentChoice,
};

/// One cluster of one rollout, as a reader of a value.
struct ValueReader<'a> {
    /// The rollout's position among all rollouts.
    rollout: usize,
    member: &'a Member,
    cluster: &'a Cluster,
    value: SharedValue,
}

/// Gives each cluster of such a value a blocker. With discovery, a cluster that joins must not make the file invalid,
/// so only `fleetup check` reports an error.
pub(super) fn block_shared_values(
    rollouts: &mut [(FieldPath<'_>, Rollout)],
    clusters: &[Arc<Cluster>],
    limits: &[Limit],
    diagnostics: &mut DiagnosticCollector,
) {
    let mut blockers: Vec<(usize, ClusterName, Wait)> = Vec::new();
    let all: Vec<_> = rollouts.iter().map(|(_, rollout)| rollout).collect();
    let mut accepted = Vec::new();
    for readers in readers_by_value(&all, clusters).into_values().flat_map(split_by_document) {
        let Some(problem) = problem_of(&readers, &all, clusters, limits) else {
            for own in readers.chunk_by(|a, b| a.rollout == b.rollout).filter(|own| own.len() > 1) {
                accepted.push((own[0].rollout, own.iter().map(|reader| reader.cluster.name.clone()).collect()));
            }
            continue;
        };
        let value = &readers[0].value.title;
        let names = short_list(readers.iter().map(|reader| &reader.cluster.name));
        let message = format!(
            "{value} feeds the clusters {names}, but {problem}; give each cluster its own value, as with `{{{{ cluster.name }}}}` in `file`"
        );
        diagnostics.error_if_strict(&rollouts[readers[0].rollout].0.child("driver"), &message);
        let wait = Wait::new(Reason::Invalid, message);
        blockers.extend(readers.iter().map(|reader| (reader.rollout, reader.cluster.name.clone(), wait.clone())));
    }
    for (rollout, cluster, wait) in blockers {
        rollouts[rollout].1.blockers.insert(cluster, wait);
    }
    for (rollout, group) in accepted {
        Arc::make_mut(&mut rollouts[rollout].1.spec).value_groups.push(group);
    }
}

/// Two readers are known to mean different documents only if both choose theirs in the same way.
fn split_by_document(readers: Vec<ValueReader<'_>>) -> Vec<Vec<ValueReader<'_>>> {
    let form = |reader: &ValueReader<'_>| match &reader.value.document {
        None => [false; 3],
        Some(DocumentChoice::Position(_)) => [true, false, false],
        Some(DocumentChoice::Manifest { kind, name }) => [false, kind.is_some(), name.is_some()],
    };
    if readers.iter().any(|reader| form(reader) != form(&readers[0])) {
        return vec![readers];
    }
    let mut by_document = BTreeMap::<_, Vec<_>>::new();
    for reader in readers {
        by_document.entry(format!("{:?}", reader.value.document)).or_default().push(reader);
    }
    by_document.into_values().collect()
}

fn readers_by_value<'a>(
    rollouts: &[&'a Rollout],
    clusters: &'a [Arc<Cluster>],
) -> BTreeMap<String, Vec<ValueReader<'a>>> {
    let mut readers = BTreeMap::<_, Vec<_>>::new();
    let any_version = Version::from("1.0.0");
    for (index, rollout) in rollouts.iter().enumerate() {
        let mut methods = rollout.overrides.iter().map(|(_, method)| method).chain([&rollout.default_method]);
        if methods.all(|method| method.driver.driver().shared_value().is_none()) {
            continue;
        }
        let by_name: HashMap<_, _> = clusters.iter().map(|cluster| (&cluster.name, cluster.as_ref())).collect();
        for member in rollout.members.iter() {
            let cluster = by_name[&member.id.cluster];
            let driver = render_driver(&rollout.method(cluster).driver, cluster.template_values(None, &any_version));
            if let Some(value) = driver.ok().and_then(|driver| driver.driver().shared_value()) {
                readers.entry(value.key.clone()).or_default().push(ValueReader {
                    rollout: index,
                    member,
                    cluster,
                    value,
                });
            }
        }
    }
    readers
}

/// Completes a sentence that ends in "but".
fn problem_of(
    readers: &[ValueReader<'_>],
    rollouts: &[&Rollout],
    clusters: &[Arc<Cluster>],
    limits: &[Limit],
) -> Option<String> {
    let first = readers.first().filter(|first| readers.iter().any(|other| other.cluster.name != first.cluster.name))?;
    let mut problems = Vec::new();
    for own in readers.chunk_by(|a, b| a.rollout == b.rollout) {
        if !own
            .iter()
            .map(|reader| &reader.cluster.name)
            .eq(readers.iter().filter(|reader| reader.rollout == first.rollout).map(|reader| &reader.cluster.name))
        {
            return Some("they are in different rollouts".to_owned());
        }
        problems.extend(problem_in_rollout(own, rollouts[own[0].rollout], clusters, limits));
    }
    problems.into_iter().next()
}

fn problem_in_rollout(
    readers: &[ValueReader<'_>],
    rollout: &Rollout,
    clusters: &[Arc<Cluster>],
    limits: &[Limit],
) -> Option<String> {
    let (spec, first) = (&rollout.spec, readers[0].member);
    for ValueReader { member, .. } in readers {
        let [own, other] = [first, member].map(|member| spec.for_member(member));
        let differences = [
            ("waves", member.wave != first.wave),
            ("windows or freezes", member.schedule != first.schedule),
            ("versions", (&own.version, &own.via) != (&other.version, &other.via)),
        ];
        if let Some((what, _)) = differences.into_iter().find(|(_, differs)| *differs) {
            return Some(format!("they have different {what}"));
        }
    }
    // Slots go to single clusters, so with fewer slots than clusters, a commit would move clusters that have none.
    let wave: Vec<_> =
        rollout.members.iter().filter(|member| member.wave == first.wave).map(|member| &member.id.cluster).collect();
    let slots = spec.waves[first.wave?].max_concurrent.resolve(wave.len());
    if slots < wave.len() {
        return Some(format!(
            "`maxConcurrent` lets only {slots} of the {} clusters of their wave move at once",
            wave.len()
        ));
    }
    for limit in limits {
        let pool_of = |cluster: &Cluster| {
            limit
                .scope
                .selects(&spec.name, &cluster.labels)
                .then(|| limit.per.as_ref().and_then(|key| cluster.labels.get(key).cloned()))
        };
        let mut pools: Vec<_> = readers.iter().filter_map(|reader| pool_of(reader.cluster)).collect();
        pools.sort();
        pools.dedup();
        for pool in pools {
            let covered: Vec<_> = clusters.iter().filter(|cluster| pool_of(cluster).as_ref() == Some(&pool)).collect();
            if covered.iter().filter(|cluster| wave.contains(&&cluster.name)).count()
                > limit.max_concurrent.resolve(covered.len())
            {
                return Some(format!("the limit {} does not let all clusters of their wave move at once", limit.name));
            }
        }
    }
    None
}

//! Resolves where a rollout's versions come from: `version` or `follow`, in the rollout and in each override.

use std::time::Duration;

use serde_json::json;

use super::{
    diagnostics::{DiagnosticCollector, FieldPath},
    rollouts::value_or,
};
use crate::{
    config::file::{follow::FollowEntry, rollout::RolloutEntry},
    domain::{
        follow::{Choice, Choices, FollowSpec, HopRule, ReleaseFilter},
        spec::rollout::RolloutSpec,
        types::{names::short_hash, version::Version},
    },
    drivers::DriverSpec,
    schema::{paths::resolve_path, scalars::Parsed},
    sources::{FollowedSource, SourceKind, SourceSettings},
};

const DEFAULT_EVERY: Duration = Duration::from_mins(10);

/// The version and the hops of the rollout's own method, or of an override.
#[derive(Clone)]
pub(super) struct MethodVersion {
    pub version: Version,
    pub via: Vec<Version>,
    /// Set for a followed version: a version to validate the settings with. The choice itself is not used for that,
    /// so that nothing a source lists can keep the fleet file from loading.
    pub example: Option<Version>,
}

/// The versions of one rollout.
pub(super) struct RolloutVersions {
    pub own: MethodVersion,
    pub overrides: Vec<MethodVersion>,
    pub follows: Vec<FollowSpec>,
}

impl RolloutVersions {
    /// Refuses an entry of `blocked` that no followed version can match, such as a tag with its prefix.
    pub fn validate_blocked(&self, field: &FieldPath<'_>, entry: &RolloutEntry, diagnostics: &mut DiagnosticCollector) {
        if [&self.own].into_iter().chain(&self.overrides).any(|method| method.example.is_none()) {
            return;
        }
        for (index, Parsed(range)) in entry.blocked.iter().flatten().enumerate() {
            let build = Version::from(range.to_string().as_str());
            if range.is_one_build() && !self.follows.iter().any(|follow| follow.filter.has_form_of(&build)) {
                let message = format!(
                    "{range} would block nothing, because `follow` takes no version of that form; write it as in 1.17.2, \
                     with no prefix and no digest"
                );
                diagnostics.error(&field.item("blocked", index), message);
            }
        }
    }
}

impl MethodVersion {
    pub fn apply_to(&self, spec: &mut RolloutSpec) {
        spec.version = self.version.clone();
        spec.via.clone_from(&self.via);
        spec.is_followed = self.example.is_some();
    }

    /// The version that the settings are validated with.
    pub fn for_validation(&self) -> &Version {
        self.example.as_ref().unwrap_or(&self.version)
    }
}

impl RolloutVersions {
    /// Whether the rollout or one of its overrides upgrades to `wanted`.
    pub fn has(&self, wanted: &Version) -> bool {
        self.overrides.iter().chain([&self.own]).any(|method| wanted.matches_build(&method.version))
    }
}

/// Resolves the versions of each rollout, and collects the sources that they follow.
pub(super) struct VersionResolver<'a> {
    pub choices: &'a Choices,
    pub sources: Vec<FollowedSource>,
}

/// The keys of a rollout or an override that decide its version.
struct VersionKeys<'a> {
    field: FieldPath<'a>,
    selector: String,
    version: Option<&'a Parsed<Version>>,
    follow: Option<&'a FollowEntry>,
    via: Vec<Version>,
    driver: &'a DriverSpec,
}

fn hops(via: Option<&Vec<Parsed<Version>>>) -> Vec<Version> {
    via.into_iter().flatten().map(|Parsed(hop)| hop.clone()).collect()
}

impl VersionResolver<'_> {
    pub fn resolve(
        &mut self,
        field: &FieldPath<'_>,
        entry: &RolloutEntry,
        diagnostics: &mut DiagnosticCollector,
    ) -> RolloutVersions {
        let written_overrides = entry.overrides.as_deref().unwrap_or_default();
        let inherits_version = |index: &usize| {
            written_overrides.get(*index).is_none_or(|written| written.version.is_none() && written.follow.is_none())
        };
        let mut follows = Vec::new();
        let keys = VersionKeys {
            field: field.clone(),
            selector: String::new(),
            version: entry.version.as_ref(),
            follow: entry.follow.as_ref(),
            via: hops(entry.via.as_ref()),
            driver: &entry.driver,
        };
        let own_variants = (0..=written_overrides.len()).filter(inherits_version).collect();
        let own = self.resolve_keys(entry, keys, own_variants, &mut follows, diagnostics);

        let mut overrides = Vec::new();
        for (index, written) in written_overrides.iter().enumerate() {
            let via = hops(written.via.as_ref().or(entry.via.as_ref()));
            if inherits_version(&index) {
                let mut method = own.clone();
                if written.via.is_some() {
                    method.via = via;
                    method.via.retain(|hop| own.example.is_none() || own.version.is_after(hop));
                }
                overrides.push(method);
                continue;
            }
            let keys = VersionKeys {
                field: field.item("overrides", index),
                selector: written.selector.selector().unwrap_or_default().to_string(),
                version: written.version.as_ref(),
                follow: written.follow.as_ref(),
                via,
                driver: written.driver.as_ref().unwrap_or(&entry.driver),
            };
            overrides.push(self.resolve_keys(entry, keys, vec![index], &mut follows, diagnostics));
        }
        if !follows.is_empty() && entry.allow_downgrade == Some(true) {
            let message =
                "a source must never move the fleet down, so `follow` and `allowDowngrade` do not go together";
            diagnostics.error(&field.child("allowDowngrade"), message);
        }
        RolloutVersions { own, overrides, follows }
    }

    fn resolve_keys(
        &mut self,
        entry: &RolloutEntry,
        keys: VersionKeys<'_>,
        variants: Vec<usize>,
        follows: &mut Vec<FollowSpec>,
        diagnostics: &mut DiagnosticCollector,
    ) -> MethodVersion {
        let VersionKeys { field, selector, via, driver, .. } = keys;
        let unusable = MethodVersion { version: Version::unchosen(), via: Vec::new(), example: Some("1.0.0".into()) };
        let written = match (keys.version, keys.follow) {
            (Some(Parsed(version)), None) => return MethodVersion { version: version.clone(), via, example: None },
            (None, Some(written)) => written,
            (None, None) => {
                diagnostics
                    .error(&field, "the key `version` is missing; add it, or `follow` to take versions from a source");
                return unusable;
            }
            (Some(_), Some(_)) => {
                diagnostics.error(&field.child("follow"), "give `version` or `follow`, not both");
                return unusable;
            }
        };
        let field = field.child("follow");
        if follows.iter().any(|other| other.selector == selector) {
            diagnostics
                .error(&field, "an earlier `follow` of this rollout has the same clusters; remove one of the two");
        }
        let Some(source) = resolve_source(&field, written, diagnostics) else { return unusable };
        let in_force = self.choices.get(&(entry.name.as_str().into(), selector.clone())).cloned();
        let Choice { version, via: chosen_via } =
            in_force.clone().unwrap_or(Choice { version: Version::unchosen(), via: Vec::new() });
        let filter = source.filters[0].clone();
        let example = Some(filter.range.lowest());
        follows.push(FollowSpec {
            selector,
            source: source.id.clone(),
            source_name: source.settings.name(),
            filter,
            min_age: value_or(written.min_age, Duration::ZERO),
            every: source.every,
            hop_rule: if driver.driver().capabilities().whole_cluster { HopRule::Calculated } else { HopRule::Written },
            written_via: via,
            variants,
            in_force,
        });
        match self.sources.iter_mut().find(|known| known.id == source.id) {
            Some(known) => {
                known.every = known.every.min(source.every);
                known.filters.extend(source.filters);
            }
            None => self.sources.push(source),
        }
        MethodVersion { version, via: chosen_via, example }
    }
}

/// The source, with the one filter of this `follow`.
fn resolve_source(
    field: &FieldPath<'_>,
    written: &FollowEntry,
    diagnostics: &mut DiagnosticCollector,
) -> Option<FollowedSource> {
    let Ok([kind]) = <[SourceKind; 1]>::try_from(written.sources()) else {
        diagnostics.error(field, "`follow` needs exactly one of image, helm, github, url, openshift and command");
        return None;
    };
    let document = field.document;
    let mut settings = SourceSettings { kind, credentials: written.credentials(), folder: document.folder.clone() };
    if let Err(error) = settings.validate() {
        diagnostics.error(&error.key.map_or(field.clone(), |key| field.child(key)), error.message);
    }
    // The id is stored, so it has no absolute path, which differs between replicas. It has no credentials, so that a
    // new token does not make every version new.
    let folder = matches!(settings.kind, SourceKind::Command(_)).then_some(&document.subfolder);
    let id = short_hash(&json!([settings.kind, folder]).to_string()).as_str().into();
    settings.credentials.resolve_paths(&|path| resolve_path(&document.folder, path));

    let Parsed(range) = &written.range;
    if range.is_one_build() {
        let message = format!("{range} is not a range of version numbers; write it as in \"~1.17\", and use `suffix`");
        diagnostics.error(&field.child("range"), message);
    }
    let every = value_or(written.every, DEFAULT_EVERY);
    if every.is_zero() {
        diagnostics.error(&field.child("every"), "`every` must be longer than 0");
    }
    let suffix = written.suffix.as_deref().map(glob::Pattern::new).transpose().unwrap_or_else(|error| {
        diagnostics.error(&field.child("suffix"), format!("this is not text with `*` as a wildcard: {}", error.msg));
        None
    });
    let filter = ReleaseFilter {
        range: range.clone(),
        prefix: written.prefix.clone().unwrap_or_default(),
        suffix,
        allows_prereleases: written.prereleases.unwrap_or(false),
    };
    Some(FollowedSource { id, settings, every, filters: vec![filter] })
}

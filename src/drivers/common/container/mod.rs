//! The containers of a pod template whose images a driver sets.

mod admission;
mod losses;
mod plan;
mod settings;

use k8s_openapi::api::core::v1::{self as core, PodSpec, PodTemplateSpec};
use kube::api::ObjectMeta;
use serde_json::{Value, json};

pub(in crate::drivers) use self::settings::workload_driver;
pub use self::{
    plan::{ImageChange, ImagePlan},
    settings::ImageSettings,
};
use super::{annotations::field_manager, image};
use crate::{
    domain::{
        types::{
            names::short_list,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::progress::TargetState,
    },
    drivers::Action,
    k8s::MANAGER,
};

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Each with the name of its list, and its position there.
fn containers(spec: Option<&PodSpec>) -> impl Iterator<Item = (&'static str, usize, &core::Container)> {
    let main = spec.into_iter().flat_map(|spec| &spec.containers).enumerate();
    let init = spec.into_iter().flat_map(|spec| spec.init_containers.iter().flatten()).enumerate();
    main.map(|(index, it)| ("containers", index, it)).chain(init.map(|(index, it)| ("initContainers", index, it)))
}

pub struct TemplateContainer {
    pub name: String,
    /// Its image as it was written. Under a hold that has put the old template back, it is the failed one.
    pub image: String,
    /// What the template has, after admission.
    admitted_image: String,
    is_pinned: bool,
    is_held_back: bool,
    /// The field manager of its image.
    pub manager: Option<String>,
    /// `containers` or `initContainers`.
    list: &'static str,
    index: usize,
}

impl TemplateContainer {
    fn image_in<'a>(&self, spec: Option<&'a PodSpec>) -> Option<&'a str> {
        containers(spec).find(|(_, _, it)| it.name == self.name)?.2.image.as_deref()
    }

    fn runs_same_image_as(&self, other: &Self) -> bool {
        self.has_same_repository_as(other) && image::version(&self.image) == image::version(&other.image)
    }

    fn has_same_repository_as(&self, other: &Self) -> bool {
        image::short_repository(&self.image) == image::short_repository(&other.image)
    }

    /// Whether it has the image that this change writes, or what admission makes of that.
    fn has(&self, change: &ImageChange, back: bool) -> bool {
        let (leaving, wanted) = change.direction(back);
        let [own, old, new] = [&self.image, leaving, wanted].map(image::repository);
        self.image == wanted
            || (self.image != leaving && image::is_equivalent(&self.image, wanted) && (own != old || old == new))
    }
}

/// The containers that move together. The main one's image says which version the workload has.
pub struct ContainerGroup {
    pub main: TemplateContainer,
    others: Vec<TemplateContainer>,
    /// Those that the fleet file says nothing about, and that run another version from the main one's repository.
    left_behind: Vec<TemplateContainer>,
    title: String,
    repository: Option<String>,
    /// What `tag` has before and after the version.
    tag_affixes: Option<(String, String)>,
    may_unpin: bool,
    /// See [`Self::try_pinning`].
    lost_digest_blocker: Option<Wait>,
}

impl ContainerGroup {
    /// `settings` have been filled in for `to`. `written` is the plan in the workload's mark, and whether the last
    /// write of that attempt went back.
    pub fn find(
        metadata: &ObjectMeta,
        template: &PodTemplateSpec,
        settings: ImageSettings<'_>,
        to: &Version,
        written: Option<(&ImagePlan, bool)>,
        title: &str,
    ) -> Result<Self, String> {
        let (recorded, mut all) = (admission::recorded(metadata), Vec::new());
        for (list, index, found) in containers(template.spec.as_ref()) {
            let (name, stored) = (found.name.clone(), found.image.clone().unwrap_or_default());
            let (field, item) = (format!("f:{list}"), format!("k:{}", json!({"name": name})));
            let manager = field_manager(metadata, &["f:spec", "f:template", "f:spec", &field, &item, "f:image"]);
            let (image, is_pinned) = (stored.clone(), image::digest(&stored).is_some());
            let mut container = TemplateContainer {
                name,
                image,
                admitted_image: stored,
                is_pinned,
                is_held_back: false,
                manager,
                list,
                index,
            };
            container.read_record(&recorded);
            if let Some((change, back)) =
                written.and_then(|(plan, back)| Some((plan.change_for(&container.name)?, back)))
            {
                container.read_as_written(change, back);
            }
            all.push(container);
        }
        let known = short_list(all.iter().map(|it| &it.name));
        let advise = |problem: String| format!("{title} {problem}; set `container` to one of: {known}");
        let names = settings.names();
        if let Some(name) = names.iter().find(|name| all.iter().all(|it| it.name != **name)) {
            return Err(advise(format!("has no container {name}")));
        }
        let position = match names.first() {
            Some(name) => all.iter().position(|it| it.name == *name),
            None => main_position(&all, template),
        };
        let main = all.remove(position.ok_or_else(|| advise("has several containers".into()))?);
        let moves = |it: &TemplateContainer| {
            if names.is_empty() { it.runs_same_image_as(&main) } else { names.contains(&it.name.as_str()) }
        };
        let (others, mut left_behind): (Vec<_>, Vec<_>) = all.into_iter().partition(moves);
        left_behind.retain(|it| names.is_empty() && it.has_same_repository_as(&main));
        let version = to.without_digest();
        let affixes = match settings.tag.map(|tag| tag.split_once(version.as_str()).unwrap_or_default()) {
            // Nobody means `1.1.0-alpine-alpine`.
            Some((before, after)) if version.as_str().starts_with(before) && version.as_str().ends_with(after) => {
                Some(("", ""))
            }
            affixes => affixes,
        };
        Ok(Self {
            main,
            others,
            left_behind,
            title: title.to_owned(),
            repository: settings.repository.map(String::from),
            tag_affixes: affixes.map(|(before, after)| (before.to_owned(), after.to_owned())),
            may_unpin: settings.unpin,
            lost_digest_blocker: None,
        })
    }

    fn containers(&self) -> impl Iterator<Item = &TemplateContainer> {
        [&self.main].into_iter().chain(&self.others)
    }

    /// For a hold that has put the old images back into the template: reads the failed ones in their place.
    pub fn use_failed_images(&mut self, plan: &ImagePlan) {
        for container in [&mut self.main].into_iter().chain(&mut self.others) {
            if let Some(change) = plan.change_for(&container.name) {
                (container.image, container.admitted_image) = (change.image.clone(), change.image.clone());
                container.is_held_back = true;
            }
        }
    }

    /// The main container's image in a pod, or in the template of a revision.
    pub fn image_in<'a>(&self, spec: Option<&'a PodSpec>) -> Option<&'a str> {
        self.main.image_in(spec)
    }

    /// Whether a pod with this spec runs what the template has, as far as its images show.
    pub fn matches_template(&self, spec: Option<&PodSpec>) -> bool {
        let runs = |it: &TemplateContainer| {
            it.image_in(spec)
                .map(|found| image::is_equivalent(found, &it.admitted_image) || image::is_equivalent(found, &it.image))
        };
        runs(&self.main) == Some(true) && self.others.iter().all(|it| runs(it) != Some(false))
    }

    /// Whether it is letter for letter the main image of the template, or one of this plan's.
    pub fn is_known_image(&self, found: &str, plan: Option<&ImagePlan>) -> bool {
        found == self.main.admitted_image
            || plan.is_some_and(|it| it.main.image == found || it.main.previous_image == found)
    }

    /// The version in an image's tag.
    fn tag_version(&self, found: &str) -> Version {
        let tag = image::version(found);
        let bare = self
            .tag_affixes
            .as_ref()
            .and_then(|(before, after)| tag.as_str().strip_prefix(before)?.strip_suffix(after));
        bare.filter(|bare| !bare.is_empty()).map_or_else(|| tag.clone(), Version::from)
    }

    pub fn has_version(&self, found: &str, version: &Version) -> bool {
        match version.digest() {
            Some(digest) => image::digest(found) == Some(digest) && self.tag_version(found) == version.without_digest(),
            None => self.tag_version(found) == *version,
        }
    }

    /// An image's version, with or without its digest as `known` have it. The first of those is the one to move to.
    pub fn version(&self, found: &str, known: &[&Version]) -> Version {
        if let Some(version) = known.iter().find(|version| self.has_version(found, version)) {
            return Version::clone(version);
        }
        let wants_digest = known.first().is_some_and(|to| to.digest().is_some()) && image::tag(found).is_some();
        match image::digest(found).filter(|_| wants_digest) {
            Some(digest) => format!("{}@{digest}", self.tag_version(found)).as_str().into(),
            None => self.tag_version(found),
        }
    }

    /// `repository` is for the containers that run the main one's.
    fn repository_for(&self, container: &TemplateContainer) -> Option<&str> {
        if container.has_same_repository_as(&self.main) { self.repository.as_deref() } else { None }
    }

    fn is_wanted_in(&self, container: &TemplateContainer, found: &str, to: &Version) -> bool {
        let has_tag = self.tag_affixes.is_none() || image::tag(found).is_none_or(|tag| tag == self.tag_for(to));
        let has_repository = self.repository_for(container).is_none_or(|it| image::repository(found) == it);
        self.has_version(found, to) && has_tag && has_repository
    }

    fn tag_for(&self, to: &Version) -> String {
        let (before, after) = self.tag_affixes.clone().unwrap_or_default();
        format!("{before}{}{after}", to.without_digest())
    }

    pub fn is_wanted(&self, found: &str, to: &Version) -> bool {
        self.is_wanted_in(&self.main, found, to)
    }

    /// The first image in the template that a move to `to` has to change.
    pub fn first_outdated_image(&self, to: &Version) -> Option<&str> {
        self.containers().find(|it| !self.is_wanted_in(it, &it.image, to)).map(|it| it.image.as_str())
    }

    /// Whether the template has what `plan` writes in this direction.
    pub fn has_planned_images(&self, plan: &ImagePlan, back: bool) -> bool {
        let has = |it: &TemplateContainer| plan.change_for(&it.name).map(|change| it.has(change, back));
        has(&self.main) == Some(true) && self.others.iter().all(|it| has(it) != Some(false))
    }

    /// The image that needs no new name: the present one, or the one from before `earlier`, digest and all.
    fn known_image<'a>(
        &self,
        it: &'a TemplateContainer,
        to: &Version,
        earlier: Option<&'a ImagePlan>,
    ) -> Option<&'a str> {
        let before = earlier.and_then(|plan| plan.change_for(&it.name)).map(|change| change.previous_image.as_str());
        [Some(it.image.as_str()), before].into_iter().flatten().find(|image| self.is_wanted_in(it, image, to))
    }

    fn image_for(&self, container: &TemplateContainer, to: &Version, earlier: Option<&ImagePlan>) -> String {
        if let Some(known) = self.known_image(container, to, earlier) {
            return known.to_owned();
        }
        let repository = self.repository_for(container).unwrap_or(image::repository(&container.image));
        if image::is_digest(to.as_str()) {
            return format!("{repository}@{to}");
        }
        let digest = to.digest().map(|digest| format!("@{digest}")).unwrap_or_default();
        format!("{repository}:{}{digest}", self.tag_for(to))
    }

    /// `previous_image` is the main container's way back. `earlier` is the move that has led to the present images.
    pub fn plan(&self, to: &Version, previous_image: &str, earlier: Option<&ImagePlan>) -> ImagePlan {
        let change = |it: &TemplateContainer, previous_image: &str| ImageChange {
            container: it.name.clone(),
            previous_image: previous_image.to_owned(),
            image: self.image_for(it, to, earlier),
        };
        let other = |it: &TemplateContainer| match earlier.and_then(|plan| plan.change_for(&it.name)) {
            _ if previous_image == self.main.image => change(it, &it.image),
            Some(before) => change(it, &before.previous_image),
            None if it.runs_same_image_as(&self.main) => change(it, previous_image),
            None => change(it, &it.image),
        };
        ImagePlan { main: change(&self.main, previous_image), others: self.others.iter().map(other).collect() }
    }

    /// The plan that puts back the very images from before `earlier`, if `to` is the version that it has left.
    pub fn rollback_plan(&self, to: &Version, earlier: Option<&ImagePlan>) -> Option<ImagePlan> {
        let earlier = earlier?;
        let left = &earlier.changes().find(|change| change.previous_image != change.image)?.previous_image;
        if !self.has_version(left, to) || self.has_version(&earlier.main.image, to) {
            return None;
        }
        let change = |it: &TemplateContainer| ImageChange {
            container: it.name.clone(),
            previous_image: it.image.clone(),
            image: earlier.change_for(&it.name).map_or(&it.image, |change| &change.previous_image).clone(),
        };
        Some(ImagePlan { main: change(&self.main), others: self.others.iter().map(change).collect() })
    }

    /// The versions in its template that differ from the main container's.
    pub fn other_versions(&self, known: &[&Version]) -> Vec<Version> {
        let own = self.version(&self.main.image, known);
        self.others.iter().map(|it| self.version(&it.image, known)).filter(|version| *version != own).collect()
    }

    fn changes<'a>(
        &'a self,
        plan: &'a ImagePlan,
        back: bool,
    ) -> impl Iterator<Item = (&'a TemplateContainer, &'a str)> {
        self.containers().filter_map(move |it| Some((it, plan.change_for(&it.name)?.direction(back).1)))
    }

    /// The template of a strategic merge patch.
    pub fn template_patch(&self, plan: &ImagePlan, back: bool) -> Value {
        let mut spec = serde_json::Map::new();
        for (TemplateContainer { list, name, .. }, image) in self.changes(plan, back) {
            if let Value::Array(items) = spec.entry(*list).or_insert(json!([])) {
                items.push(json!({"name": name, "image": image}));
            }
        }
        json!({"spec": spec})
    }

    /// The JSON pointers of the images in the workload, each with what `plan` would put back.
    pub fn previous_image_fields(&self, plan: &ImagePlan) -> Vec<(String, Value)> {
        let pointer = |it: &TemplateContainer| format!("/spec/template/spec/{}/{}/image", it.list, it.index);
        self.changes(plan, true).map(|(it, image)| (pointer(it), json!(image))).collect()
    }

    /// For a template that no longer has what was written in this direction.
    pub fn reverted(&self, plan: &ImagePlan, back: bool) -> Action {
        let is_changed =
            |it: &&TemplateContainer| plan.change_for(&it.name).is_some_and(|change| !it.has(change, back));
        let TemplateContainer { admitted_image: stored, manager, .. } =
            self.containers().find(is_changed).unwrap_or(&self.main);
        if manager.as_deref() != Some(MANAGER) {
            return Action::reverted(manager.clone(), &format!("the image to {stored}"), &self.title);
        }
        let message = format!("admission has changed the image that fleetup wrote to {} into {stored}", self.title);
        Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, message)))
    }
}

/// The default container, or else the first, if no other runs another image.
fn main_position(all: &[TemplateContainer], template: &PodTemplateSpec) -> Option<usize> {
    let default = template.metadata.as_ref().and_then(|it| it.annotations.as_ref()?.get(DEFAULT_CONTAINER));
    let first = all.first()?;
    let is_alone = all.iter().all(|it| it.list != first.list || it.runs_same_image_as(first));
    if is_alone { Some(0) } else { all.iter().position(|it| Some(&it.name) == default) }
}

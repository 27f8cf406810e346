//! The container of a pod template whose image a driver sets.

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use super::{image, marks::manager_of};
use crate::{
    config::text::{Mistake, Text},
    domain::{names::some_of, version::Version},
};

pub fn validate(container: Option<&Text>, repository: Option<&Text>, to: &Version) -> Result<(), Mistake> {
    container.iter().try_for_each(|container| container.require_name("container"))?;
    if let Some(repository) = repository.filter(|text| !image::is_repository(&text.sample())) {
        return Err(Mistake::at(
            "repository",
            format!("{repository:?} is not an image repository; leave out any tag, digest or https://"),
        ));
    }
    if !image::is_tag(to.as_str()) {
        return Err(Mistake::of_version(format!(
            "{:?} cannot be an image tag, which has only letters, digits, `_`, `.` and `-`",
            to.as_str()
        )));
    }
    Ok(())
}

fn containers(spec: Option<&PodSpec>) -> impl Iterator<Item = (&'static str, &Container)> {
    let main = spec.into_iter().flat_map(|spec| &spec.containers).map(|container| ("containers", container));
    let init = spec.into_iter().flat_map(|spec| spec.init_containers.iter().flatten());
    main.chain(init.map(|container| ("initContainers", container)))
}

pub struct Slot {
    pub name: String,
    /// Its image in the template.
    pub image: String,
    /// `containers` or `initContainers`.
    list: &'static str,
    /// Its position in that list.
    index: usize,
    repository: Option<String>,
}

impl Slot {
    pub fn find(
        template: Option<&PodSpec>,
        name: Option<&Text>,
        repository: Option<&Text>,
        title: &str,
    ) -> Result<Self, String> {
        let found = match name {
            Some(name) => containers(template)
                .find(|(_, container)| container.name == **name)
                .ok_or(format!("has no container {name}")),
            None => containers(template)
                .next()
                .filter(|_| template.is_some_and(|spec| spec.containers.len() == 1))
                .ok_or("has several containers".to_owned()),
        };
        let known = || some_of(containers(template).map(|(_, container)| &container.name));
        let (list, container) =
            found.map_err(|problem| format!("{title} {problem}; set `container` to one of: {}", known()))?;
        let (name, image) = (container.name.clone(), container.image.clone().unwrap_or_default());
        let index = containers(template).filter(|(own, _)| *own == list).take_while(|(_, it)| it.name != name).count();
        Ok(Self { name, image, list, index, repository: repository.map(ToString::to_string) })
    }

    pub fn image_of<'a>(&self, pod: &'a Pod) -> Option<&'a str> {
        containers(pod.spec.as_ref()).find(|(_, container)| container.name == self.name)?.1.image.as_deref()
    }

    pub fn is_wanted(&self, found: &str, to: &Version) -> bool {
        image::version(found) == *to
            && self.repository.as_ref().is_none_or(|repository| image::repository(found) == repository)
    }

    /// Going back to `earlier` restores that image exactly, digest and all.
    pub fn image_for(&self, to: &Version, earlier: Option<&str>) -> String {
        let known = [Some(self.image.as_str()), earlier].into_iter().flatten().find(|image| self.is_wanted(image, to));
        known.map_or_else(
            || format!("{}:{to}", self.repository.as_deref().unwrap_or(image::repository(&self.image))),
            String::from,
        )
    }

    /// The template of a strategic merge patch.
    pub fn template(&self, image: &str) -> Value {
        json!({"spec": {self.list: [{"name": self.name, "image": image}]}})
    }

    /// The JSON pointer of its image in the workload.
    pub fn pointer(&self) -> String {
        format!("/spec/template/spec/{}/{}/image", self.list, self.index)
    }

    pub fn manager(&self, metadata: &ObjectMeta) -> Option<String> {
        let (list, item) = (format!("f:{}", self.list), format!("k:{}", json!({"name": self.name})));
        manager_of(metadata, &["f:spec", "f:template", "f:spec", &list, &item, "f:image"])
    }
}

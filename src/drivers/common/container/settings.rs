//! The keys by which a workload's driver says which containers move, and to which image.

use super::super::image;
use crate::{
    domain::types::version::Version,
    schema::text::{FieldError, Text},
};

/// Declares the settings of a driver that sets images in a pod template.
macro_rules! workload_driver {
    ($name:ident) => {
        $crate::drivers::common::target_ref::namespaced_driver! {
            pub struct $name {
                /// The one container whose image changes. Default: the main one, and all that run the same image.
                container: Option<$crate::schema::text::Text>,
                /// In place of `container`: several, which all get the same tag.
                #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
                containers: Option<Vec<$crate::schema::text::Text>>,
                /// Moves the image to this repository, too.
                repository: Option<$crate::schema::text::Text>,
                /// The tag to write, such as `"{{ to }}-alpine"`. Default: the version.
                #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
                tag: Option<$crate::schema::text::Text>,
                /// Lets an image that is pinned by a digest move to a tag alone. Default: false.
                #[serde(default, skip_serializing_if = "std::ops::Not::not")]
                unpin: bool,
            }
        }

        impl $name {
            /// See [`crate::drivers::Driver::identity`].
            fn workload_identity(&self) -> serde_json::Value {
                let Self { namespace, name, selector, container, containers, repository, tag, unpin: _ } = self;
                serde_json::json!({
                    "namespace": namespace, "name": name, "selector": selector,
                    "container": container, "containers": containers, "repository": repository, "tag": tag,
                })
            }

            fn images(&self) -> $crate::drivers::common::container::ImageSettings<'_> {
                $crate::drivers::common::container::ImageSettings {
                    container: self.container.as_ref(),
                    containers: self.containers.as_deref(),
                    repository: self.repository.as_deref(),
                    tag: self.tag.as_ref(),
                    unpin: self.unpin,
                }
            }
        }
    };
}
pub(in crate::drivers) use workload_driver;

#[derive(Clone, Copy)]
pub struct ImageSettings<'a> {
    pub container: Option<&'a Text>,
    pub containers: Option<&'a [Text]>,
    pub repository: Option<&'a str>,
    pub tag: Option<&'a Text>,
    pub unpin: bool,
}

impl<'a> ImageSettings<'a> {
    /// The containers that the fleet file names. The first is the main one.
    pub fn names(self) -> Vec<&'a str> {
        self.container.into_iter().chain(self.containers.unwrap_or_default()).map(|name| &**name).collect()
    }

    pub fn validate(self, to: &Version) -> Result<(), FieldError> {
        self.container.iter().try_for_each(|container| container.validate_name("container"))?;
        if let Some(names) = self.containers {
            if self.container.is_some() {
                return Err(FieldError::at("containers", "give `container` or `containers`, not both"));
            }
            if names.is_empty() || (1..names.len()).any(|index| names[..index].contains(&names[index])) {
                return Err(FieldError::at("containers", "list each container once, or take the key out"));
            }
            names.iter().try_for_each(|name| name.validate_name("containers"))?;
        }
        let is_repository = |text: &&str| image::is_repository(&Text::from((*text).to_owned()).sample());
        if let Some(repository) = self.repository.filter(|text| !is_repository(text)) {
            let message = format!("{repository:?} is not an image repository; leave out any tag, digest or https://");
            return Err(FieldError::at("repository", message));
        }
        let version = to.without_digest();
        // An image with no tag has its digest for a version, and a rollback may lead to that.
        if image::is_digest(version.as_str()) {
            return Ok(());
        }
        if !image::is_tag(version.as_str()) {
            return Err(FieldError::in_version(format!(
                "{:?} cannot be an image tag, which has only letters, digits, `_`, `.` and `-`",
                version.as_str()
            )));
        }
        match self.tag.map(|tag| tag.sample_with(version.as_str())) {
            Some(tag) if !tag.contains(version.as_str()) || !image::is_tag(&tag) => {
                Err(FieldError::at("tag", "write a tag with the version in it, as in \"{{ to }}-alpine\""))
            }
            _ => Ok(()),
        }
    }
}

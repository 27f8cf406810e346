//! Renders `{{ … }}` in the strings of drivers and checks. An inserted value is never expanded again.

use super::{
    names::{ClusterName, Labels, short_list},
    version::Version,
};

/// The values of the template variables for one target.
#[derive(Clone, Copy)]
pub struct TemplateValues<'a> {
    pub cluster: &'a ClusterName,
    pub labels: &'a Labels,
    /// `None` until the target has been read.
    pub from: Option<&'a Version>,
    pub to: &'a Version,
}

/// Why a template cannot be rendered.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("{template:?} opens `{{{{` and has no `}}}}`")]
    Unclosed { template: String },
    #[error("unknown variable {name:?}; use cluster.name, cluster.labels.KEY, from or to")]
    UnknownVariable { name: String },
    #[error(
        "the target's version {:?} cannot be inserted into {template:?}: a version must start with a letter or a digit, and have at most 128 letters, digits, `.`, `_`, `-` and `+`",
        .version.as_str()
    )]
    UnsafeVersion { version: Version, template: String },
    #[error("`from` is not known yet, because the target has not been read")]
    FromUnknown,
    #[error(
        "{template:?} needs the label {key:?}, but cluster {cluster} has only: {}; add the label in the fleet file",
        short_list(.existing_keys)
    )]
    MissingLabel { template: String, key: String, cluster: ClusterName, existing_keys: Vec<String> },
}

/// A variable between `{{` and `}}`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TemplateVariable<'a> {
    Cluster,
    Label(&'a str),
    From,
    To,
}

impl<'a> TemplateVariable<'a> {
    fn parse(name: &'a str) -> Result<Self, TemplateError> {
        match name {
            "cluster.name" => Ok(Self::Cluster),
            "from" => Ok(Self::From),
            "to" => Ok(Self::To),
            _ => match name.strip_prefix("cluster.labels.") {
                Some(key) => Ok(Self::Label(key)),
                None => Err(TemplateError::UnknownVariable { name: name.to_owned() }),
            },
        }
    }
}

/// Replaces each variable with the result of `value_of`.
fn expand(
    template: &str,
    mut value_of: impl FnMut(TemplateVariable<'_>) -> Result<String, TemplateError>,
) -> Result<String, TemplateError> {
    replace_variables(template, |name| value_of(TemplateVariable::parse(name)?))
}

/// Replaces each `{{ NAME }}` with the result of `value_of`, whatever the name is.
pub fn replace_variables<'a, E: From<TemplateError>>(
    template: &'a str,
    mut value_of: impl FnMut(&'a str) -> Result<String, E>,
) -> Result<String, E> {
    let mut output = String::new();
    let mut rest = template;
    while let Some((literal, after_open)) = rest.split_once("{{") {
        let Some((name, after_close)) = after_open.split_once("}}") else {
            return Err(TemplateError::Unclosed { template: template.to_owned() }.into());
        };
        output.push_str(literal);
        output.push_str(&value_of(name.trim())?);
        rest = after_close;
    }
    Ok(output + rest)
}

/// Fills in every variable. A version is inserted without its digest.
///
/// No value can break out of a URL, a query or an argument, because cluster names and labels are valid label values and
/// versions are checked here. Only `+` may need escaping, and is written as `escaped_plus`.
pub fn render(template: &str, values: TemplateValues<'_>, escaped_plus: &str) -> Result<String, TemplateError> {
    let render_version = |version: &Version| {
        let tag = version.without_digest();
        if !tag.is_safe_to_interpolate() {
            return Err(TemplateError::UnsafeVersion { version: version.clone(), template: template.to_owned() });
        }
        Ok(tag.as_str().replace('+', escaped_plus))
    };
    expand(template, |variable| match variable {
        TemplateVariable::Cluster => Ok(values.cluster.to_string()),
        TemplateVariable::To => render_version(values.to),
        TemplateVariable::From => render_version(values.from.ok_or(TemplateError::FromUnknown)?),
        TemplateVariable::Label(key) => values.labels.get(key).cloned().ok_or_else(|| TemplateError::MissingLabel {
            template: template.to_owned(),
            key: key.to_owned(),
            cluster: values.cluster.clone(),
            existing_keys: values.labels.keys().cloned().collect(),
        }),
    })
}

/// Fills in everything except the versions, for a template that is used both to upgrade and to roll back.
pub fn render_cluster(template: &str, values: TemplateValues<'_>) -> Result<String, TemplateError> {
    expand(template, |variable| match variable {
        TemplateVariable::From => Ok("{{ from }}".into()),
        TemplateVariable::To => Ok("{{ to }}".into()),
        TemplateVariable::Cluster => Ok(values.cluster.to_string()),
        TemplateVariable::Label(key) => render(&format!("{{{{ cluster.labels.{key} }}}}"), values, "+"),
    })
}

/// Fills in the versions that [`render_cluster`] has left in a template.
pub fn render_versions(template: &str, from: &Version, to: &Version) -> Result<String, TemplateError> {
    render(template, TemplateValues { cluster: &"".into(), labels: &Labels::new(), from: Some(from), to }, "+")
}

/// Fills in the same harmless value for every variable, so that the result can be validated without a cluster.
pub fn render_with_placeholder(template: &str, placeholder: &str) -> Result<String, TemplateError> {
    expand(template, |_| Ok(placeholder.to_owned()))
}

/// Whether the template is valid and uses `{{ from }}`.
pub fn uses_from(template: &str) -> bool {
    uses(template, TemplateVariable::From)
}

/// Whether the template is valid and uses `{{ from }}` or `{{ to }}`.
pub fn uses_version(template: &str) -> bool {
    uses_from(template) || uses(template, TemplateVariable::To)
}

fn uses(template: &str, wanted: TemplateVariable<'_>) -> bool {
    let mut found = false;
    let expanded = expand(template, |variable| {
        found |= variable == wanted;
        Ok(String::new())
    });
    expanded.is_ok() && found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered_from(text: &str, from: &str) -> Result<String, TemplateError> {
        let labels = Labels::from([("a.io/team".into(), "shop".into())]);
        render(
            text,
            TemplateValues { cluster: &"eu-1".into(), labels: &labels, from: Some(&from.into()), to: &"2".into() },
            "%2B",
        )
    }

    fn rendered(text: &str) -> Result<String, TemplateError> {
        rendered_from(text, "1+k3s1")
    }

    #[test]
    fn inserted_values_cannot_inject_syntax() {
        let text = "{{cluster.name}}/{{ cluster.labels.a.io/team }}/{{ from }}/{{ to }}";
        assert_eq!(rendered(text).unwrap(), "eu-1/shop/1%2Bk3s1/2");
        for from in ["{{ to }}", "1\"} or vector(1)", "../admin", "--force"] {
            assert!(rendered_from(text, from).unwrap_err().to_string().contains("cannot be inserted"));
        }
    }

    #[test]
    fn errors_name_their_cause() {
        assert!(rendered("{{ cluster.labels.env }}").unwrap_err().to_string().contains("needs the label \"env\""));
        assert!(rendered("{{ name }}").unwrap_err().to_string().contains("unknown variable"));
        assert!(rendered("{{ to").unwrap_err().to_string().contains("has no `}}`"));
    }
}

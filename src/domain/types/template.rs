//! `{{ … }}` in the strings of drivers and checks. Values are put in once and never read again.

use super::{
    names::{ClusterName, Labels, short_list},
    version::Version,
};

#[derive(Clone, Copy)]
pub struct TemplateValues<'a> {
    pub cluster: &'a ClusterName,
    pub labels: &'a Labels,
    /// Unknown until the target has been read.
    pub from: Option<&'a Version>,
    pub to: &'a Version,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TemplateVariable<'a> {
    Cluster,
    Label(&'a str),
    From,
    To,
}

fn expand(text: &str, mut value: impl FnMut(TemplateVariable<'_>) -> Result<String, String>) -> Result<String, String> {
    let mut out = String::new();
    let mut rest = text;
    while let Some((before, open)) = rest.split_once("{{") {
        let (name, after) = open.split_once("}}").ok_or_else(|| format!("{text:?} opens `{{{{` and has no `}}}}`"))?;
        let variable = match name.trim() {
            "cluster.name" => TemplateVariable::Cluster,
            "from" => TemplateVariable::From,
            "to" => TemplateVariable::To,
            name => name.strip_prefix("cluster.labels.").map(TemplateVariable::Label).ok_or_else(|| {
                format!("unknown variable {name:?}; use cluster.name, cluster.labels.KEY, from or to")
            })?,
        };
        out.push_str(before);
        out.push_str(&value(variable)?);
        rest = after;
    }
    Ok(out + rest)
}

/// Names and labels are label values, and versions are plain, so none can break out of a URL, a query or an argument.
/// `plus` is how to write the one character that is left to escape. A version is put in without its digest.
pub fn render(text: &str, values: TemplateValues<'_>, plus: &str) -> Result<String, String> {
    let version = |version: &Version| match version.without_digest() {
        tag if tag.is_safe_to_interpolate() => Ok(tag.as_str().replace('+', plus)),
        _ => Err(format!("the target's version {:?} is not fit to be put into {text:?}", version.as_str())),
    };
    expand(text, |variable| match variable {
        TemplateVariable::Cluster => Ok(values.cluster.to_string()),
        TemplateVariable::To => version(values.to),
        TemplateVariable::From => version(values.from.ok_or("`from` is not known yet")?),
        TemplateVariable::Label(key) => values.labels.get(key).cloned().ok_or_else(|| {
            format!(
                "{text:?} needs the label {key:?}, but cluster {} has only: {}; add it in the fleet file",
                values.cluster,
                short_list(values.labels.keys())
            )
        }),
    })
}

/// Fills in all but the versions, for text that is used in both directions.
pub fn render_cluster(text: &str, values: TemplateValues<'_>) -> Result<String, String> {
    expand(text, |variable| match variable {
        TemplateVariable::From => Ok("{{ from }}".into()),
        TemplateVariable::To => Ok("{{ to }}".into()),
        TemplateVariable::Cluster => Ok(values.cluster.to_string()),
        TemplateVariable::Label(key) => render(&format!("{{{{ cluster.labels.{key} }}}}"), values, "+"),
    })
}

/// Fills in what [`render_cluster`] has left.
pub fn render_versions(text: &str, from: &Version, to: &Version) -> Result<String, String> {
    render(text, TemplateValues { cluster: &"".into(), labels: &Labels::new(), from: Some(from), to }, "+")
}

/// The text with a harmless value for each variable, so that it can be checked without a cluster.
pub fn render_sample(text: &str, value: &str) -> Result<String, String> {
    expand(text, |_| Ok(value.to_owned()))
}

pub fn uses_from(text: &str) -> bool {
    let mut found = false;
    let expanded = expand(text, |variable| {
        found |= variable == TemplateVariable::From;
        Ok(String::new())
    });
    expanded.is_ok() && found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered_from(text: &str, from: &str) -> Result<String, String> {
        let labels = Labels::from([("a.io/team".into(), "shop".into())]);
        render(
            text,
            TemplateValues { cluster: &"eu-1".into(), labels: &labels, from: Some(&from.into()), to: &"2".into() },
            "%2B",
        )
    }

    fn rendered(text: &str) -> Result<String, String> {
        rendered_from(text, "1+k3s1")
    }

    #[test]
    fn values_stay_text() {
        let text = "{{cluster.name}}/{{ cluster.labels.a.io/team }}/{{ from }}/{{ to }}";
        assert_eq!(rendered(text).unwrap(), "eu-1/shop/1%2Bk3s1/2");
        for from in ["{{ to }}", "1\"} or vector(1)", "../admin", "--force"] {
            assert!(rendered_from(text, from).unwrap_err().contains("not fit"));
        }
    }

    #[test]
    fn mistakes_are_named() {
        assert!(rendered("{{ cluster.labels.env }}").unwrap_err().contains("needs the label \"env\""));
        assert!(rendered("{{ name }}").unwrap_err().contains("unknown variable"));
        assert!(rendered("{{ to").unwrap_err().contains("has no `}}`"));
    }
}

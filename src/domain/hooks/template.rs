//! Renders `{{ … }}` in a hook's arguments and in its Job. A text is rendered in one pass, just before the hook starts,
//! so an inserted value is never expanded again.

use std::sync::LazyLock;

use super::AttemptHooks;
use crate::domain::{
    types::template::{self, TemplateError, TemplateValues},
    upgrade::attempt::AttemptOutcome,
};

/// The values of the template variables for one hook.
#[derive(Clone, Copy)]
pub struct HookValues<'a> {
    pub target: TemplateValues<'a>,
    pub hooks: &'a AttemptHooks,
    /// The value of `{{ result }}`. Only `finally` hooks use it.
    pub result: AttemptOutcome,
}

impl<'a> HookValues<'a> {
    /// The values before any hook has run, to try the templates with.
    pub fn before_start(target: TemplateValues<'a>) -> Self {
        static NO_HOOKS: LazyLock<AttemptHooks> = LazyLock::new(AttemptHooks::default);
        Self { target, hooks: &NO_HOOKS, result: AttemptOutcome::Succeeded }
    }
}

/// A variable in a hook's template.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookVariable<'a> {
    /// The output of the hook with this name.
    Output(&'a str),
    Result,
    /// One of the variables that drivers and checks have too.
    Common(&'a str),
}

/// Why a hook's template cannot be rendered.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HookTemplateError {
    #[error("unknown variable {0:?}; use cluster.name, cluster.labels.KEY, from, to, hooks.NAME.output or result")]
    UnknownVariable(String),
    #[error(transparent)]
    Template(#[from] TemplateError),
}

impl<'a> HookVariable<'a> {
    fn parse(name: &'a str) -> Result<Self, HookTemplateError> {
        if name == "result" {
            return Ok(Self::Result);
        }
        if let Some(hook) = name.strip_prefix("hooks.").and_then(|rest| rest.strip_suffix(".output")) {
            return Ok(Self::Output(hook));
        }
        match template::render_with_placeholder(&braced(name), "") {
            Ok(_) => Ok(Self::Common(name)),
            Err(_) => Err(HookTemplateError::UnknownVariable(name.to_owned())),
        }
    }
}

fn braced(name: &str) -> String {
    format!("{{{{ {name} }}}}")
}

/// The variables of a template, in order.
pub fn variables(text: &str) -> Result<Vec<HookVariable<'_>>, HookTemplateError> {
    let mut variables = Vec::new();
    template::replace_variables(text, |name| {
        variables.push(HookVariable::parse(name)?);
        Ok::<_, HookTemplateError>(String::new())
    })?;
    Ok(variables)
}

/// Fills in every variable. `escape` is applied to the output of other hooks, which can be any text.
pub fn render(text: &str, values: HookValues<'_>, escape: fn(&str) -> String) -> Result<String, HookTemplateError> {
    template::replace_variables(text, |name| match HookVariable::parse(name)? {
        HookVariable::Output(hook) => Ok(escape(values.hooks.output_of(hook))),
        HookVariable::Result => Ok(values.result.to_string()),
        HookVariable::Common(name) => Ok(template::render(&braced(name), values.target, "+")?),
    })
}

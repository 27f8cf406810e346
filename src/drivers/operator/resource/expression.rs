//! The user's CEL expressions.

use std::collections::HashMap;

use cel::{Context, Program};
use regex::Regex;
use serde_json::Value;

const TYPES: [&str; 9] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "uint"];
const FUNCTIONS: [&str; 12] = [
    "bytes",
    "contains",
    "double",
    "dyn",
    "endsWith",
    "int",
    "matches",
    "size",
    "startsWith",
    "string",
    "type",
    "uint",
];

fn compile(source: &str) -> Result<Program, String> {
    Program::compile(source)
        .map_err(|errors| format!("this is not CEL: {}", errors.to_string().lines().next().unwrap_or_default()))
}

pub fn check(source: &str, has_pods: bool) -> Result<(), String> {
    let program = compile(source)?;
    let references = program.references();
    let is_operator = |name: &str| !name.starts_with(|c: char| c.is_ascii_alphabetic());
    if let Some(name) =
        references.functions().into_iter().filter(|name| !is_operator(name) && !FUNCTIONS.contains(name)).min()
    {
        return Err(format!("there is no function {name}; beside CEL's macros, there are: {}", FUNCTIONS.join(", ")));
    }
    // The list of names includes those that a macro such as `exists(c, …)` binds.
    let is_bound = |name: &str| Regex::new(&format!(r"\(\s*{name}\s*,")).is_ok_and(|binding| binding.is_match(source));
    let is_known = |name: &str| {
        ["self", "to"].contains(&name) || (name == "pods" && has_pods) || TYPES.contains(&name) || is_bound(name)
    };
    match references.variables().into_iter().filter(|name| !is_known(name)).min() {
        Some(name) => Err(format!("there is no variable {name}; there are `self`, `to` and, with podLabel, `pods`")),
        None => Ok(()),
    }
}

/// Whole numbers become `int`, as in Kubernetes' own CEL.
fn convert(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(truth) => (*truth).into(),
        Value::Number(number) => number.as_i64().map_or_else(|| number.as_f64().unwrap_or(f64::NAN).into(), Into::into),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(convert).collect::<Vec<_>>().into(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.clone(), convert(field))).collect::<HashMap<_, _>>().into()
        }
    }
}

pub struct CelScope(Context<'static, 'static>);

impl CelScope {
    pub fn new(object: &Value, pods: &Value) -> Self {
        let mut context = Context::default();
        context.add_variable_from_value("self", convert(object));
        context.add_variable_from_value("pods", convert(pods));
        Self(context)
    }

    fn evaluate(&self, key: &str, source: &str, to: &str) -> Result<cel::Value, String> {
        let mut context = self.0.new_inner_scope();
        context.add_variable_from_value("to", to);
        compile(source)?.execute(&context).map_err(|error| format!("`{key}` cannot be evaluated: {error}"))
    }

    pub fn truth(&self, key: &str, source: &str, to: &str) -> Result<bool, String> {
        match self.evaluate(key, source, to)? {
            cel::Value::Bool(truth) => Ok(truth),
            _ => Err(format!("`{key}` is neither true nor false")),
        }
    }

    pub fn text(&self, key: &str, source: &str, to: &str) -> Result<String, String> {
        match self.evaluate(key, source, to)? {
            cel::Value::String(text) if !text.is_empty() => Ok(text.to_string()),
            _ => Err(format!("`{key}` gives no text")),
        }
    }
}

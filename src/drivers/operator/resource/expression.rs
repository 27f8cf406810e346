//! Checks and evaluates the CEL expressions in the settings of the driver `resource`.

use std::{
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
    sync::{Arc, LazyLock},
};

use cel::{Context, Env, Program};
use regex::Regex;
use serde_json::Value;

use crate::domain::types::version::Version;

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

/// A template can give each cluster its own expressions, so the cache is emptied at this size.
const MAX_CACHED_PROGRAMS: usize = 256;

/// The first argument of a call, which in a macro is the name of a variable.
static BINDING: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\(\s*(\w+)\s*,").expect("a valid pattern"));

static STANDARD_LIBRARY: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

thread_local! {
    /// Compiled expressions by their text. Compiling takes far longer than evaluating.
    static PROGRAMS: RefCell<HashMap<String, Rc<Program>>> = RefCell::default();
}

/// Why an expression is invalid, or cannot be evaluated. `key` is the setting that holds the expression.
#[derive(Debug, thiserror::Error)]
pub enum ExpressionError {
    #[error("the expression is not CEL: {}", source.to_string().lines().next().unwrap_or_default())]
    Syntax { source: cel::ParseErrors },
    #[error("there is no function {name}; beside CEL's macros, there are: {}", FUNCTIONS.join(", "))]
    UnknownFunction { name: String },
    #[error("there is no variable {name}; there are `self`, `to` and, with podLabel, `pods`")]
    UnknownVariable { name: String },
    #[error("`{key}` cannot be evaluated: {source}")]
    Evaluation { key: &'static str, source: Box<cel::ExecutionError> },
    #[error("`{key}` is neither true nor false")]
    NotABoolean { key: &'static str },
    #[error("`{key}` must evaluate to a string that is not empty")]
    NotAString { key: &'static str },
}

fn compile(source: &str) -> Result<Rc<Program>, ExpressionError> {
    PROGRAMS.with_borrow_mut(|programs| {
        if let Some(program) = programs.get(source) {
            return Ok(program.clone());
        }
        let program = Rc::new(Program::compile(source).map_err(|source| ExpressionError::Syntax { source })?);
        if programs.len() >= MAX_CACHED_PROGRAMS {
            programs.clear();
        }
        programs.insert(source.to_owned(), program.clone());
        Ok(program)
    })
}

/// Checks an expression's syntax, functions and variables, without a cluster.
pub fn check(source: &str, has_pods: bool) -> Result<(), ExpressionError> {
    let program = compile(source)?;
    let references = program.references();
    let is_operator = |name: &str| !name.starts_with(|c: char| c.is_ascii_alphabetic());
    if let Some(name) =
        references.functions().into_iter().filter(|name| !is_operator(name) && !FUNCTIONS.contains(name)).min()
    {
        return Err(ExpressionError::UnknownFunction { name: name.to_owned() });
    }
    // The referenced variables include those that a macro such as `exists(c, …)` binds.
    let is_bound = |name: &str| BINDING.captures_iter(source).any(|binding| &binding[1] == name);
    let is_known = |name: &str| {
        ["self", "to"].contains(&name) || (name == "pods" && has_pods) || TYPES.contains(&name) || is_bound(name)
    };
    match references.variables().into_iter().filter(|name| !is_known(name)).min() {
        Some(name) => Err(ExpressionError::UnknownVariable { name: name.to_owned() }),
        None => Ok(()),
    }
}

/// Converts JSON to a CEL value. Whole numbers become `int`, as in Kubernetes' own CEL.
fn to_cel(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(boolean) => (*boolean).into(),
        Value::Number(number) => number.as_i64().map_or_else(|| number.as_f64().unwrap_or(f64::NAN).into(), Into::into),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(to_cel).collect::<Vec<_>>().into(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.clone(), to_cel(field))).collect::<HashMap<_, _>>().into()
        }
    }
}

/// The variables `self` and `pods`, for evaluating expressions against one read of the object.
pub struct CelScope(Context<'static, 'static>);

impl CelScope {
    pub fn new(object: &Value, pods: &Value) -> Self {
        let mut context = Context::with_env(STANDARD_LIBRARY.clone());
        context.add_variable_from_value("self", to_cel(object));
        context.add_variable_from_value("pods", to_cel(pods));
        Self(context)
    }

    fn evaluate(&self, key: &'static str, expression: &str, to: &Version) -> Result<cel::Value, ExpressionError> {
        let mut context = self.0.new_inner_scope();
        context.add_variable_from_value("to", to.as_str());
        compile(expression)?
            .execute(&context)
            .map_err(|error| ExpressionError::Evaluation { key, source: Box::new(error) })
    }

    pub fn evaluate_bool(&self, key: &'static str, expression: &str, to: &Version) -> Result<bool, ExpressionError> {
        match self.evaluate(key, expression, to)? {
            cel::Value::Bool(boolean) => Ok(boolean),
            _ => Err(ExpressionError::NotABoolean { key }),
        }
    }

    pub fn evaluate_string(
        &self,
        key: &'static str,
        expression: &str,
        to: &Version,
    ) -> Result<String, ExpressionError> {
        match self.evaluate(key, expression, to)? {
            cel::Value::String(text) if !text.is_empty() => Ok(text.to_string()),
            _ => Err(ExpressionError::NotAString { key }),
        }
    }
}

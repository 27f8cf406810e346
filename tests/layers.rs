//! The rules for the layout of src/, checked on its syntax. These tests need no server.

use std::{collections::BTreeMap, fs, path::Path, sync::LazyLock};

use regex::Regex;
use syn::{
    Attribute, Block, Ident, ImplItemFn, Item, ItemMod, ItemUse, Macro, Meta, MetaList, UseTree, Visibility,
    visit::{self, Visit},
};
use walkdir::WalkDir;

use crate::support::programs::ROOT;

/// The top-level folders of src/. A folder may import only from the folders before it.
const LAYERS: [&str; 25] = [
    "util",
    "domain",
    "schema",
    "api",
    "metrics",
    "store",
    "exec",
    "k8s",
    "clients",
    "sources",
    "discovery",
    "checks",
    "drivers",
    "hooks",
    "config",
    "inventory",
    "planning",
    "preflight",
    "notify",
    "actors",
    "http",
    "daemon",
    "sim",
    "cli",
    "testing",
];

/// The layer that is test code as a whole, and that the test code of every layer may import.
const TESTING: &str = "testing";

/// Crates that src/domain must not use. `actix` also stands for `actix_web` and its like.
const IMPURE_CRATES: [&str; 6] = ["utoipa", "fail", "kube", "actix", "tokio", "sqlx"];

/// Finds paths in the arguments of macros and attributes, which `syn` does not parse.
static PATH_IN_TOKENS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+(\s*::\s*\w+)+").unwrap());

/// Where a path or a type was found.
#[derive(Clone, Default)]
struct Location {
    /// Relative to src/.
    file: String,
    /// Empty for the crate root.
    module: Vec<String>,
    is_test_code: bool,
}

impl Location {
    fn folder(&self) -> Option<&str> {
        self.module.first().map(String::as_str)
    }
}

/// A path in a `use`, a type, an expression, a macro or an attribute.
struct UsedPath {
    location: Location,
    segments: Vec<String>,
}

impl UsedPath {
    /// The first segment below the crate root, for a path that starts with `crate`, `self` or `super`.
    fn imported_folder(&self) -> Option<&str> {
        if !["crate", "self", "super"].contains(&self.segments.first()?.as_str()) {
            return None;
        }
        let mut resolved: Vec<&str> = self.location.module.iter().map(String::as_str).collect();
        for segment in &self.segments {
            match segment.as_str() {
                "crate" => resolved.clear(),
                "super" => _ = resolved.pop(),
                "self" => {}
                name => resolved.push(name),
            }
        }
        resolved.first().copied()
    }
}

/// A struct, enum, trait or type alias outside function bodies.
struct TypeDefinition {
    location: Location,
    name: String,
    is_alias: bool,
    is_public: bool,
    has_doc: bool,
}

/// The paths and the types of a set of source files.
#[derive(Default)]
struct SourceIndex {
    files: Vec<Location>,
    paths: Vec<UsedPath>,
    types: Vec<TypeDefinition>,
    /// Modules that are declared with `#[cfg(test)]`. Their code may be in other files.
    test_modules: Vec<Vec<String>>,
    /// Where the visitor is.
    current: Location,
    is_in_function: bool,
}

impl SourceIndex {
    /// Takes each file as its path below src/, and its text.
    fn new(files: &[(impl AsRef<str>, impl AsRef<str>)]) -> Self {
        let mut index = Self { test_modules: vec![vec![TESTING.to_owned()]], ..Self::default() };
        for (file, text) in files {
            let file = file.as_ref();
            let syntax = syn::parse_file(text.as_ref()).unwrap_or_else(|error| panic!("src/{file}: {error}"));
            let is_test_code = has_cfg_test(&syntax.attrs);
            index.current = Location { file: file.to_owned(), module: module_of(file), is_test_code };
            index.files.push(index.current.clone());
            index.visit_file(&syntax);
        }
        index
    }

    fn of_repository() -> Self {
        let src = Path::new(ROOT).join("src");
        let mut files = Vec::new();
        for entry in WalkDir::new(&src).sort_by_file_name() {
            let path = entry.unwrap().into_path();
            if path.extension().is_some_and(|extension| extension == "rs") {
                let name = path.strip_prefix(&src).unwrap().display().to_string();
                files.push((name, fs::read_to_string(&path).unwrap()));
            }
        }
        assert!(files.len() > LAYERS.len(), "only {} files were found in {}", files.len(), src.display());
        Self::new(&files)
    }

    fn is_test_code(&self, location: &Location) -> bool {
        location.is_test_code || self.test_modules.iter().any(|module| location.module.starts_with(module))
    }

    fn layer_violations(&self) -> Vec<String> {
        let mut violations = Vec::new();
        for file in &self.files {
            if let Some(folder) = file.folder()
                && layer_rank(folder).is_none()
            {
                violations.push(format!("{}: `{folder}` is not in LAYERS", file.file));
            }
        }
        for path in &self.paths {
            let Some(folder) = path.location.folder() else { continue };
            let Some(imported) = path.imported_folder() else { continue };
            let is_allowed = match imported {
                TESTING => self.is_test_code(&path.location),
                // A glob on the crate root would bring every folder into scope unchecked.
                "*" => false,
                _ => layer_rank(imported) <= layer_rank(folder),
            };
            if !is_allowed {
                violations.push(format!(
                    "{}: {folder} must not import {}",
                    path.location.file,
                    path.segments.join("::")
                ));
            }
        }
        violations
    }

    fn impure_domain_paths(&self) -> Vec<String> {
        let mut violations = Vec::new();
        for path in self.paths.iter().filter(|path| path.location.folder() == Some("domain")) {
            let is_impure_crate = match path.segments.as_slice() {
                [first, _, ..] => IMPURE_CRATES.contains(&first.as_str()) || first.starts_with("actix_"),
                _ => false,
            };
            if is_impure_crate || path.segments.iter().any(|segment| segment == "fail_point") {
                violations.push(format!(
                    "{}: the domain must not use {}",
                    path.location.file,
                    path.segments.join("::")
                ));
            }
        }
        violations
    }

    fn production_types(&self) -> impl Iterator<Item = &TypeDefinition> {
        self.types.iter().filter(|definition| !self.is_test_code(&definition.location))
    }

    fn duplicate_type_names(&self) -> Vec<String> {
        let mut files_by_name = BTreeMap::<&str, Vec<&str>>::new();
        for definition in self.production_types().filter(|definition| !definition.is_alias) {
            files_by_name.entry(&definition.name).or_default().push(&definition.location.file);
        }
        files_by_name.retain(|_, files| files.len() > 1);
        files_by_name.iter().map(|(name, files)| format!("{name} is defined in {}", files.join(" and "))).collect()
    }

    fn undocumented_public_types(&self) -> Vec<String> {
        self.production_types()
            .filter(|definition| definition.is_public && !definition.has_doc)
            .map(|definition| format!("{}: {} has no doc comment", definition.location.file, definition.name))
            .collect()
    }

    fn add_path(&mut self, segments: Vec<String>) {
        self.paths.push(UsedPath { location: self.current.clone(), segments });
    }

    /// Adds a path for each leaf of a `use` tree.
    fn add_use_tree(&mut self, tree: &UseTree, prefix: &[String]) {
        let extended = |segment: String| [prefix, &[segment]].concat();
        match tree {
            UseTree::Path(path) => self.add_use_tree(&path.tree, &extended(path.ident.to_string())),
            UseTree::Name(name) => self.add_path(extended(name.ident.to_string())),
            UseTree::Rename(rename) => self.add_path(extended(rename.ident.to_string())),
            UseTree::Glob(_) => self.add_path(extended("*".to_owned())),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use_tree(tree, prefix);
                }
            }
        }
    }

    fn add_paths_in_tokens(&mut self, tokens: &str) {
        for found in PATH_IN_TOKENS.find_iter(tokens) {
            self.add_path(found.as_str().split("::").map(|segment| segment.trim().to_owned()).collect());
        }
    }

    fn add_type(&mut self, item: &Item, name: &Ident, visibility: &Visibility) {
        if self.is_in_function {
            return;
        }
        let is_doc =
            |attribute: &Attribute| matches!(&attribute.meta, Meta::NameValue(pair) if pair.path.is_ident("doc"));
        self.types.push(TypeDefinition {
            location: self.current.clone(),
            name: name.to_string(),
            is_alias: matches!(item, Item::Type(_)),
            is_public: matches!(visibility, Visibility::Public(_)),
            has_doc: attributes_of(item).iter().any(is_doc),
        });
    }
}

impl<'ast> Visit<'ast> for SourceIndex {
    fn visit_item(&mut self, item: &'ast Item) {
        let was_test_code = self.current.is_test_code;
        self.current.is_test_code |= has_cfg_test(attributes_of(item));
        match item {
            Item::Struct(definition) => self.add_type(item, &definition.ident, &definition.vis),
            Item::Enum(definition) => self.add_type(item, &definition.ident, &definition.vis),
            Item::Trait(definition) => self.add_type(item, &definition.ident, &definition.vis),
            Item::Type(definition) => self.add_type(item, &definition.ident, &definition.vis),
            _ => {}
        }
        visit::visit_item(self, item);
        self.current.is_test_code = was_test_code;
    }

    fn visit_impl_item_fn(&mut self, method: &'ast ImplItemFn) {
        let was_test_code = self.current.is_test_code;
        self.current.is_test_code |= has_cfg_test(&method.attrs);
        visit::visit_impl_item_fn(self, method);
        self.current.is_test_code = was_test_code;
    }

    fn visit_item_mod(&mut self, module: &'ast ItemMod) {
        self.current.module.push(module.ident.to_string());
        if self.current.is_test_code {
            self.test_modules.push(self.current.module.clone());
        }
        visit::visit_item_mod(self, module);
        self.current.module.pop();
    }

    fn visit_block(&mut self, block: &'ast Block) {
        let was_in_function = std::mem::replace(&mut self.is_in_function, true);
        visit::visit_block(self, block);
        self.is_in_function = was_in_function;
    }

    fn visit_item_use(&mut self, import: &'ast ItemUse) {
        self.add_use_tree(&import.tree, &[]);
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.add_path(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &'ast Macro) {
        self.add_paths_in_tokens(&invocation.tokens.to_string());
        visit::visit_macro(self, invocation);
    }

    fn visit_meta_list(&mut self, attribute: &'ast MetaList) {
        self.add_paths_in_tokens(&attribute.tokens.to_string());
        visit::visit_meta_list(self, attribute);
    }
}

fn layer_rank(folder: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| *layer == folder)
}

/// Both `store/sql.rs` and `store/sql/mod.rs` give `["store", "sql"]`.
fn module_of(file: &str) -> Vec<String> {
    if file == "lib.rs" || file == "main.rs" {
        return Vec::new();
    }
    file.trim_end_matches(".rs").trim_end_matches("/mod").split('/').map(String::from).collect()
}

fn has_cfg_test(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg") && attribute.parse_args::<Ident>().is_ok_and(|argument| argument == "test")
    })
}

fn attributes_of(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

#[track_caller]
fn assert_no_violations(violations: &[String]) {
    assert!(violations.is_empty(), "{} violations in src/:\n{}", violations.len(), violations.join("\n"));
}

#[test]
fn each_folder_imports_only_from_earlier_layers() {
    assert_no_violations(&SourceIndex::of_repository().layer_violations());
}

#[test]
fn the_domain_uses_no_io_crate_and_no_fail_point() {
    assert_no_violations(&SourceIndex::of_repository().impure_domain_paths());
}

#[test]
fn no_type_name_is_defined_twice() {
    assert_no_violations(&SourceIndex::of_repository().duplicate_type_names());
}

#[test]
fn every_public_type_has_a_doc_comment() {
    assert_no_violations(&SourceIndex::of_repository().undocumented_public_types());
}

#[test]
fn the_checker_reports_each_way_to_import_a_later_layer() {
    let index = SourceIndex::new(&[
        ("lib.rs", "pub use crate::cli::main;"),
        ("store/mod.rs", "use crate::{domain::Run, http::{self, Server}}; use super::cli; #[cfg(test)] mod tests;"),
        ("store/sql.rs", "use super::Store; fn open() { super::super::k8s::get(); assert!(crate::sim::is_on()); }"),
        ("store/tests.rs", "use crate::{testing::fixtures, actors::Notifier};"),
        ("util/a.rs", "use crate::testing::fixtures; #[cfg(test)] mod tests { use {super::*, crate::testing::at}; }"),
        ("util/b.rs", "use crate::*;"),
        ("extras/mod.rs", ""),
    ]);
    assert_eq!(
        index.layer_violations(),
        [
            "extras/mod.rs: `extras` is not in LAYERS",
            "store/mod.rs: store must not import crate::http::self",
            "store/mod.rs: store must not import crate::http::Server",
            "store/mod.rs: store must not import super::cli",
            "store/sql.rs: store must not import super::super::k8s::get",
            "store/sql.rs: store must not import crate::sim::is_on",
            "store/tests.rs: store must not import crate::actors::Notifier",
            "util/a.rs: util must not import crate::testing::fixtures",
            "util/b.rs: util must not import crate::*",
        ]
    );
}

#[test]
fn the_checker_reports_io_crates_and_fail_points_in_the_domain() {
    let index = SourceIndex::new(&[
        ("domain/a.rs", "use tokio::time; #[derive(utoipa::ToSchema)] struct Run;"),
        ("domain/b.rs", r#"fn fail() { fail_point!("waves"); fail(); }"#),
        ("store/mod.rs", "use sqlx::Row;"),
    ]);
    assert_eq!(
        index.impure_domain_paths(),
        [
            "domain/a.rs: the domain must not use tokio::time",
            "domain/a.rs: the domain must not use utoipa::ToSchema",
            "domain/b.rs: the domain must not use fail_point",
        ]
    );
}

#[test]
fn the_checker_reports_duplicate_and_undocumented_types_outside_tests_and_functions() {
    let index = SourceIndex::new(&[
        ("domain/a.rs", "/// A run.\npub struct Run; pub enum Phase {} struct Wave; fn plan() { pub struct Phase; }"),
        ("store/mod.rs", "trait Run {} #[cfg(test)] mod tests { pub struct Wave; }"),
    ]);
    assert_eq!(index.duplicate_type_names(), ["Run is defined in domain/a.rs and store/mod.rs"]);
    assert_eq!(index.undocumented_public_types(), ["domain/a.rs: Phase has no doc comment"]);
}

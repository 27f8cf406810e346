//! A rollout's checks: their files, and their names as components.

use std::collections::HashMap;

use super::{Findings, Place};
use crate::{checks::CheckSpec, discovery::kubeconfig_files};

/// A component has one set of conditions per cluster, so its name must mean one thing.
#[derive(Default)]
pub(super) struct Components<'a>(HashMap<String, (CheckSpec, Place<'a>)>);

impl<'a> Components<'a> {
    pub fn resolve(&mut self, rollout: &Place<'a>, checks: &[CheckSpec], findings: &mut Findings) -> Vec<CheckSpec> {
        let resolve = |(index, spec): (usize, &CheckSpec)| {
            let place = rollout.at(format_args!("checks[{index}]")).at(<&str>::from(spec));
            let mut spec = spec.clone();
            spec.check_mut().resolve_paths(&|path| kubeconfig_files::resolve(&place.document.folder, path));
            if let Err(mistake) = spec.check().validate() {
                findings.refuse(&place.at(mistake.key.unwrap_or_default()), mistake.message);
            }
            if spec.check().when().is_some_and(<[_]>::is_empty) {
                findings
                    .refuse(&place.at("when"), "this check would never apply; list when it does, or take the key out");
            }
            self.name(spec, place, findings)
        };
        checks.iter().enumerate().map(resolve).collect()
    }

    fn name(&mut self, mut spec: CheckSpec, place: Place<'a>, findings: &mut Findings) -> CheckSpec {
        let (plain, is_named) = (spec.check().name().to_owned(), spec.check_mut().name_mut().is_some());
        for number in 2.. {
            let (first, first_place) =
                self.0.entry(spec.check().name().to_owned()).or_insert((spec.clone(), place.clone()));
            if *first == spec {
                break;
            }
            if is_named {
                let message = format!(
                    "duplicate name: a different check at {} is also called {plain}; set another `name`",
                    first_place.address()
                );
                findings.refuse(&place.at("name"), message);
                break;
            }
            *spec.check_mut().name_mut() = Some(format!("{plain}-{number}").into());
        }
        spec
    }
}

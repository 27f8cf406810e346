//! The errors that `fleetup check` finds in hooks.

use std::fs;

use super::{KUBECONFIG, load};

const STATEFUL_SET: &str = "{statefulSet: {namespace: shop, name: cart}}";
const JOB: &str = "{apiVersion: batch/v1, kind: Job, spec: {template: {spec: {containers: [{name: a, image: a}]}}}}";

/// The errors in a fleet with this driver and these hooks, next to the manifest `job.yaml`.
fn errors(driver: &str, hooks: &str, manifest: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let fleet = format!(
        "clusters: [{{name: dev-1, kubeconfig: kubeconfig}}]\nrollouts: [{{name: cart, version: 1.1.0, driver: {driver}, hooks: {hooks}}}]"
    );
    for (name, text) in [("kubeconfig", KUBECONFIG), ("job.yaml", manifest), ("fleet.yaml", &fleet)] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    load(&folder.path().join("fleet.yaml")).err().map(|errors| errors.to_string()).unwrap_or_default()
}

#[test]
fn a_mistake_in_a_hook_is_reported_at_its_key() {
    for (hooks, expected) in [
        ("{before: [{name: a}]}", "hooks.before[0]: hook a needs exactly one of"),
        ("{before: [{name: a, run: [x], job: job.yaml}]}", "exactly one of"),
        ("{after: [{name: a, run: []}]}", "hooks.after[0].run: list the program"),
        ("{after: [{name: a, run: [x], timeout: 0s}]}", "no time to run"),
        ("{before: [{name: a, run: [x]}], finally: [{name: a, run: [x]}]}", "duplicate hook name"),
        ("{before: [{name: a, run: [x, '{{ hooks.a.output }}']}]}", "names no hook that runs before"),
        ("{before: [{name: a, run: [x, '{{ hooks.b.output }}']}], after: [{name: b, run: [x]}]}", "names no hook"),
        ("{after: [{name: a, run: [x, '{{ result }}']}]}", "only in `finally`"),
        ("{after: [{name: a, run: [x, '{{ hooks.a }}']}]}", "unknown variable"),
        ("{before: [{name: a, run: [x]}, {name: b, run: ['{{ hooks.a.output }}']}]}", "the program's name"),
        ("{before: [{name: a, job: absent.yaml}]}", "cannot read the Job's manifest"),
        ("{befor: []}", "before"),
    ] {
        let errors = errors(STATEFUL_SET, hooks, JOB);
        assert!(errors.contains(expected), "{hooks}: {errors}");
    }
    let valid =
        "{finally: [{name: b, run: [x, 5, '{{ hooks.a.output }} {{ result }}']}], before: [{name: a, job: job.yaml}]}";
    assert_eq!(errors(STATEFUL_SET, valid, JOB), "");
}

#[test]
fn a_mistake_in_a_manifest_names_the_file() {
    let hooks = "{before: [{name: a, job: job.yaml}]}";
    for (manifest, expected) in [
        (String::new(), "exactly one object"),
        (format!("{JOB}\n---\n{JOB}"), "exactly one object"),
        (JOB.replace("kind: Job", "kind: Pod"), "exactly one object"),
        (JOB.replace("}}}}", ""), "not valid YAML"),
        (JOB.replace("image: a", "args: a"), "not a valid Job"),
        (JOB.replace("{name: a, image: a}", ""), "no containers"),
        (JOB.replace("containers", "restartPolicy: Always, containers"), "restartPolicy"),
        (JOB.replace("kind: Job", "kind: Job, metadata: {namespace: '{{ to }}'}"), "metadata.namespace may use only"),
    ] {
        let errors = errors(STATEFUL_SET, hooks, &manifest);
        assert!(errors.contains(expected) && errors.contains("job.yaml"), "{manifest}: {errors}");
    }
    assert!(errors(STATEFUL_SET, hooks, &JOB.replace("image: a", "image: '{{ result }}'")).contains("`finally`"));
    assert!(errors("{command: {upgrade: [x]}}", hooks, JOB).contains("set metadata.namespace"));
}

//! A large fleet whose versions are in one repository.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    time::{Duration, Instant},
};

use futures::future::join_all;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    goal,
    process::Process,
    simulation::{Simulation, wait_for_metric},
    support::{
        control_plane,
        git::{Repository, git},
    },
};

const CLUSTERS: usize = 500;

/// Stands in for each cluster's GitOps controller: every second, it applies the files that have changed.
async fn apply_commits(simulation: &Simulation, repository: &Repository) {
    let config: Value = serde_json::from_str(&simulation.env.read("sim.json")).unwrap();
    let mut applied = git(&repository.path, &["rev-parse", "main"]);
    loop {
        sleep(Duration::from_secs(1)).await;
        let tip = git(&repository.path, &["rev-parse", "main"]);
        let changed = git(&repository.path, &["diff", "--name-only", applied.trim(), tip.trim()]);
        let apply = async |file: &str| {
            let index = file.trim_start_matches("sim-").trim_end_matches(".yaml").parse::<usize>().unwrap() - 1;
            let kubeconfig =
                control_plane::kubeconfig("it", &config["clusters"][index]["cluster"], &config["users"][index]["user"]);
            let sets = kube::Api::<k8s_openapi::api::apps::v1::StatefulSet>::namespaced(
                control_plane::client(&kubeconfig),
                "shop",
            );
            let patch =
                json!({"spec": {"template": {"spec": {"containers": [{"name": "cart", "image": "shop/cart:1.1.0"}]}}}});
            sets.patch("cart", &PatchParams::default(), &Patch::Strategic(patch)).await.unwrap();
        };
        join_all(changed.lines().map(apply)).await;
        applied = tip;
    }
}

pub async fn run() {
    fleetup::install_crypto_provider();
    let repository = Repository::create();
    let files: Vec<_> =
        (1..=CLUSTERS).map(|number| (format!("sim-{number}.yaml"), "image: {tag: 1.0.0}\n".to_owned())).collect();
    repository.commit_on("main", &files);
    let mut simulation = Simulation::start(CLUSTERS).await;
    simulation.inject(0..CLUSTERS, json!({"podStartMs": 1000})).await;
    let verify = json!({"statefulSet": {"namespace": "shop", "name": "cart"}});
    let driver =
        json!({"repo": repository.path, "file": "{{ cluster.name }}.yaml", "field": "image.tag", "verify": verify});
    simulation.write_fleet(
        CLUSTERS,
        "1.1.0",
        json!({"maxConcurrent": 50, "driver": {"statefulSet": null, "git": driver}}),
    );
    // A wrapper records each command that the daemon runs.
    let (env, path) = (&mut simulation.env, std::env::var("PATH").unwrap());
    env.write(
        "bin/git",
        format!("#!/bin/sh\necho \"$2\" >>{}\nPATH='{path}' exec git \"$@\"\n", env.path("git.log").display()),
    );
    fs::set_permissions(env.path("bin/git"), fs::Permissions::from_mode(0o755)).unwrap();
    env.variables.push(("PATH", format!("{}:{path}", env.path("bin").display())));

    let began = Instant::now();
    let daemon = simulation.env.start_daemon(&[]).await;
    tokio::select! {
        () = wait_for_metric(&daemon, "upgrades_total", &["succeeded"], CLUSTERS, Duration::from_secs(1)) => {}
        () = apply_commits(&simulation, &repository) => {}
    }
    let count = |command: &str| simulation.env.read("git.log").lines().filter(|line| *line == command).count();
    let (commits, clones) = (repository.own_commits().len(), count("init"));
    let (took, peak) = (began.elapsed(), Process(daemon.pid()).peak());
    println!(
        "{CLUSTERS} clusters, 50 at a time: {commits} commits, {clones} clone, {} fetches, {took:.0?}, {peak:.0} MiB",
        count("fetch")
    );
    goal(commits <= 30 && clones == 1, "at most 30 commits and one clone");
}

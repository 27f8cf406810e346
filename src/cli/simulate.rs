//! `fleetup simulate`: serves simulated clusters until it is stopped.

use anyhow::{Context, anyhow};

use super::{CliError, CliResult, args::SimulateArgs, output, render::count, signals::StopSignals};
use crate::{
    domain::forecast::completion::Completion,
    sim::fleet::{Distribution, SimClusterSpec, SimFleet},
};

pub async fn simulate(SimulateArgs { kubeconfig, clusters, faults, openshift }: SimulateArgs) -> CliResult {
    let mut stop = StopSignals::listen_including_hangup()?;
    let path = kubeconfig.display();
    if kubeconfig.exists() {
        return Err(CliError::usage(anyhow!("{path} exists, and is never overwritten; name a new file")));
    }
    let openshift = openshift.then_some("4.18.10");
    let cluster_spec = |number| SimClusterSpec {
        name: format!("sim-{number}"),
        version: "1.0.0",
        distribution: openshift.map(|release| (Distribution::Openshift, release)),
        faults: faults.clone(),
    };
    let fleet = tokio::select! {
        fleet = SimFleet::start((1..=clusters).map(cluster_spec).collect()) => fleet?,
        () = stop.requested() => return Ok(Completion::Done),
    };
    fleet.write_kubeconfig(&kubeconfig).with_context(|| format!("cannot write {path}"))?;
    output::note(format_args!(
        "Simulating {}, each with the StatefulSet shop/cart on 1.0.0. Press Ctrl-C to stop. Try:\n  \
         kubectl --kubeconfig {path} -n shop describe pod cart-2\n  \
         fleetup init --kubeconfig {path}",
        count(clusters.into(), "cluster"),
    ));
    stop.requested().await;
    std::fs::remove_file(&kubeconfig).ok();
    Ok(Completion::Done)
}

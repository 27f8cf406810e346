//! `fleetup simulate`.

use anyhow::{Context, anyhow};

use super::{Failure, Outcome, args::SimulateArgs, output, render::count, signals::Stop};
use crate::{
    domain::forecast::completion::Ending,
    sim::fleet::{Blueprint, Distribution, Fleet},
};

pub async fn simulate(SimulateArgs { kubeconfig, clusters, faults, openshift }: SimulateArgs) -> Outcome {
    let (mut stop, path) = (Stop::listen_also_for_hangups()?, kubeconfig.display());
    if kubeconfig.exists() {
        return Err(Failure::usage(anyhow!("{path} exists, and is never overwritten; name a new file")));
    }
    let openshift = openshift.then_some("4.18.10");
    let blueprint = |number| Blueprint {
        name: format!("sim-{number}"),
        version: "1.0.0",
        distribution: openshift.map(|release| (Distribution::Openshift, release)),
        faults: faults.clone(),
    };
    let fleet = tokio::select! {
        fleet = Fleet::start((1..=clusters).map(blueprint).collect()) => fleet?,
        () = stop.requested() => return Ok(Ending::Done),
    };
    fleet.write_kubeconfig(&kubeconfig).with_context(|| format!("cannot write {path}"))?;
    output::note(format_args!(
        "Simulating {}, each with the StatefulSet shop/cart on 1.0.0. Ctrl-C ends it. Try:\n  \
         kubectl --kubeconfig {path} -n shop describe pod cart-2\n  \
         fleetup init --kubeconfig {path}",
        count(clusters.into(), "cluster"),
    ));
    stop.requested().await;
    std::fs::remove_file(&kubeconfig).ok();
    Ok(Ending::Done)
}

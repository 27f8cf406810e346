//! fleetup beside `kubectl set image` and `kubectl rollout status`, for all members at once, on one real API server.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    process::Stdio,
    time::{Duration, Instant},
};

use fleetup::sim::workload;
use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use tokio::process::Command;

use crate::{
    goal,
    process::Process,
    support::{
        member::{Backend, Member},
        programs::find,
        test_env::{TestEnv, rollout},
    },
};

const PODS: u32 = 5;
const POD_START: Duration = Duration::from_millis(500);
const ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
struct Measurement {
    seconds: f64,
    mebibytes: f64,
    requests: f64,
}

/// Runs programs, and samples the total memory of the running programs.
#[derive(Default)]
struct ProcessMonitor(RefCell<BTreeSet<u32>>);

impl ProcessMonitor {
    async fn run(&self, command: &mut Command) {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let pid = child.id().unwrap();
        self.0.borrow_mut().insert(pid);
        assert!(child.wait().await.unwrap().success(), "{command:?}");
        self.0.borrow_mut().remove(&pid);
    }

    async fn measure(&self, members: &[Member], work: impl Future<Output = ()>) -> Measurement {
        let requests = async || {
            Backend::RealA
                .control_plane()
                .await
                .requests()
                .into_iter()
                .filter(|request| request != "update leases")
                .count()
        };
        let before = requests().await;
        let began = Instant::now();
        let mut mebibytes = 0.0_f64;
        let sample = async {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                mebibytes = mebibytes.max(self.0.borrow().iter().map(|pid| Process(*pid).proportional()).sum());
            }
        };
        tokio::select! { () = work => {} () = sample => {} }
        let seconds = began.elapsed().as_secs_f64();
        Measurement { seconds, mebibytes, requests: (requests().await - before) as f64 / members.len() as f64 }
    }
}

async fn member(index: usize) -> Member {
    let member = Member::empty(Backend::RealA, &format!("m{index}")).await;
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", PODS)).await;
    member.deploy(workload::stateful_set("dns", "dns:1", 1)).await;
    member.inject(|faults| faults.pod_start_ms = POD_START.as_millis().try_into().unwrap());
    member
}

/// The median measurements of kubectl and of fleetup.
async fn race(members: &[Member]) -> [Measurement; 2] {
    // kubectl keeps its discovery cache in this home folder, as it would for a person.
    let home = tempfile::tempdir().unwrap();
    let monitor = ProcessMonitor::default();
    let mut measurements = [Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        let [kubectl_version, fleetup_version] = [0, 1].map(|side| format!("{}.{round}.{side}", members.len() + 1));
        let check = json!({"workloads": {"name": "dns", "namespace": "{{ cluster.labels.namespace }}", "statefulSets": ["dns"]}});
        let settings = json!({"stableFor": "0s", "maxConcurrent": "100%", "checks": [check]});
        let env = TestEnv::new(&members.iter().collect::<Vec<_>>(), rollout(&fleetup_version, settings));
        let script = async |member: &Member| {
            for words in [
                format!("set image statefulset/cart cart=shop/cart:{kubectl_version}"),
                "rollout status statefulset/cart".into(),
            ] {
                let mut kubectl = Command::new(find("kubectl"));
                kubectl.env_clear().env("HOME", home.path());
                kubectl.env("KUBECONFIG", env.path(&format!("{}.kubeconfig", member.name)));
                monitor.run(kubectl.args(["-n", &member.namespace]).args(words.split(' '))).await;
            }
        };
        measurements[0].push(
            monitor
                .measure(members, async {
                    join_all(members.iter().map(script)).await;
                })
                .await,
        );
        measurements[1].push(monitor.measure(members, monitor.run(&mut env.command(&["run", "--once"]))).await);
        assert_eq!(members[0].versions().await, [fleetup_version.as_str(); PODS as usize]);
    }
    measurements.map(|mut measurements| {
        measurements.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        measurements[ROUNDS / 2]
    })
}

pub async fn run() {
    let mut members = Vec::new();
    for size in [1, 100] {
        members.extend(stream::iter(members.len()..size).map(member).buffered(10).collect::<Vec<_>>().await);
        let [kubectl, fleetup] = race(&members).await;
        println!("{size} at once\n  kubectl: {kubectl:.2?}\n  fleetup: {fleetup:.2?}");
        goal(fleetup.requests <= f64::from(30 + PODS), "30 requests, and one for each pod");
        match size {
            1 => goal(fleetup.seconds <= 1.25 * (POD_START * PODS).as_secs_f64(), "1.25 times the floor"),
            _ => goal(
                fleetup.seconds <= 0.6 * kubectl.seconds && 30.0 * fleetup.mebibytes <= kubectl.mebibytes,
                "0.6 of kubectl's time, and a thirtieth of its memory",
            ),
        }
    }
}

//! The programs that a scenario's daemon launches: hooks, Helm and commands. Each launch is logged, and can be killed.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    driver::Driver,
    invariants::InvariantChecker,
    scenario::{CLUSTERS, Scenario},
};
use crate::support::{programs::find, test_env::TestEnv};

/// The file that has the cluster of each killed program.
pub const KILL_LOG: &str = "killed";
const HOOKS: [&str; 3] = ["before", "after", "finally"];

/// `launch CLUSTER NAME PROGRAM…`. The daemon gives it a process group of its own, and its parent is the shim.
const LAUNCH: &str = r#"#!/bin/sh
folder=${0%/*} cluster=$1
echo "$1 $2" >>"$folder/launched"
shift 2
if test -e "$folder/kill" && mv "$folder/kill" "$folder/kill.$$" 2>/dev/null; then
    echo "$cluster" >>"$folder/killed"
    read -r delay with_shim <"$folder/kill.$$"
    "$@" &
    sleep "$delay"
    kill -9 ${with_shim:+"$PPID"} 0
fi
exec "$@"
"#;

/// A replica that cannot see a program waits for its timeout, and the default timeouts would outlast a run.
const TIMEOUT: &str = "3m";

/// Adds the scenario's hooks, and makes the driver start its program through [`LAUNCH`].
pub fn add_to_rollout(rollout: &mut Value, env: &TestEnv, scenario: &Scenario) {
    env.write_script("launch", LAUNCH);
    let launch = env.path("launch").display().to_string();
    if scenario.has_hooks {
        for hook in HOOKS {
            rollout["hooks"][hook] = json!([{"name": hook, "run": [launch, "{{ cluster.name }}", hook, "sleep", "0.3"], "timeout": TIMEOUT}]);
        }
    }
    if scenario.driver == Driver::Command {
        rollout["driver"]["command"]["timeout"] = TIMEOUT.into();
        for name in ["upgrade", "rollback"] {
            let argv = rollout["driver"]["command"][name].as_array_mut().unwrap();
            argv.splice(..0, [json!(launch), json!("{{ cluster.name }}"), json!(name)]);
        }
    }
    if scenario.driver.is_helm() {
        rollout["driver"]["helm"]["timeout"] = TIMEOUT.into();
        let program = &mut rollout["driver"]["helm"]["program"];
        let helm = find(program.as_str().unwrap()).display().to_string();
        for cluster in CLUSTERS {
            // Only the upgrade itself has labels.
            let upgrade = format!(r#"case "$*" in *--labels*) exec {launch} {cluster} upgrade {helm} "$@" ;; esac"#);
            env.write_script(&format!("helm-{cluster}"), &format!("#!/bin/sh\n{upgrade}\nexec {helm} \"$@\"\n"));
        }
        *program = json!(env.path("helm-{{ cluster.name }}"));
    }
}

/// Has the next launched program killed, at a random moment.
pub fn kill_next(env: &TestEnv, rng: &mut Rng) {
    env.write("kill", format!("0.{:03} {}\n", rng.u32(..600), if rng.bool() { "with-shim" } else { "" }));
}

impl InvariantChecker {
    /// A launch is stored before it is made. If the daemon dies in between, the next daemon cannot know that the
    /// program never ran, and has to report its outcome as lost.
    pub fn excuse_lost_launch(&self, index: usize, upgrade: &Value) {
        let log = std::fs::read_to_string(self.folder.join("launched")).unwrap_or_default();
        let never_ran = |name: &str| log.lines().all(|line| line != format!("{} {name}", CLUSTERS[index]));
        let shown = upgrade.to_string();
        let has_lost_hook = HOOKS.iter().any(|hook| shown.contains(&format!("hook {hook} is lost")) && never_ran(hook));
        let has_lost_program =
            self.scenario.driver.runs_program() && upgrade["reason"] == "OutcomeUnknown" && never_ran("upgrade");
        if has_lost_hook || has_lost_program {
            self.state().interrupted.insert(index);
        }
    }

    /// Checks that each hook, and the driver's program, has run once for each attempt.
    pub fn check_launches(&self, env: &TestEnv) {
        let log = env.read("launched");
        for (index, name) in CLUSTERS.into_iter().enumerate() {
            let launches = log.lines().filter_map(|line| line.strip_prefix(&format!("{name} ")));
            let (hooks, programs): (Vec<_>, Vec<_>) = launches.partition(|launch| HOOKS.contains(launch));
            if self.is_interrupted(index) {
                let mut attempts = hooks.split_inclusive(|hook| *hook == "finally");
                let position = |hook: &&str| HOOKS.iter().position(|known| known == hook);
                let is_right = attempts.all(|attempt| attempt.is_sorted_by(|one, next| position(one) < position(next)));
                self.require(is_right, format!("{name}: the hooks ran as {hooks:?}"));
                continue;
            }
            let has_started = self.state().started.contains(&index);
            let upgrades = programs.iter().filter(|program| **program == "upgrade").count();
            let expected = usize::from(has_started && self.scenario.driver.runs_program());
            self.require(upgrades == expected, format!("{name}: the driver's programs ran as {programs:?}"));
            let attempt: &[&str] = match has_started && self.scenario.has_hooks {
                false => &[],
                true if self.scenario.crashing_cluster == Some(name) => &["before", "finally"],
                true => &HOOKS,
            };
            // Each attempt that was withdrawn before its start has run `before` and `finally`.
            let withdrawn = hooks.strip_suffix(attempt);
            let is_right = withdrawn.is_some_and(|all| all.chunks(2).all(|pair| pair == ["before", "finally"]));
            self.require(is_right, format!("{name}: the hooks ran as {hooks:?}"));
        }
    }
}

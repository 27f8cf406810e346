//! What Helm needs for an upgrade or a rollback, and the commands that are built from that.

use std::{path::Path, sync::Arc, time::Duration};

use serde_json::Value;

use super::{
    HelmDriver,
    archive::Chart,
    chart,
    cli::Helm,
    release::{ATTEMPT_LABEL, InstalledRelease, PREVIOUS_LABEL, REVISION_LABEL, Revision, STORE_LABEL},
    values,
};
use crate::{
    domain::types::{
        version::Version,
        wait::{Reason, Wait},
    },
    drivers::{AttemptContext, common::error::ObserveError},
    exec::{Program, ProgramFile, Secrets, StdoutMode},
    k8s::client::Client,
};

/// Helm's own `--timeout` is for each of the chart's hooks, and gives the better message, so it gets to run out first.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(30);
/// On SIGTERM, Helm marks its revision as failed instead of leaving it pending.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// The chart and the `values` files of an upgrade.
#[derive(Clone)]
pub struct ChartInputs {
    pub chart: Arc<Chart>,
    pub values_files: Vec<ProgramFile>,
}

impl ChartInputs {
    /// See [`chart::get`] for `max_age`.
    pub async fn read(driver: &HelmDriver, to: &Version, max_age: Duration) -> Result<Self, Wait> {
        let values_files = values::read_files(driver).await?;
        Ok(Self { chart: chart::get(driver, to, max_age).await?, values_files })
    }

    /// Another chart would replace every object of the release.
    pub fn ensure_same_chart(&self, driver: &HelmDriver, current: &Revision) -> Result<(), Wait> {
        let name = &self.chart.metadata.name;
        if *name == current.chart_name {
            return Ok(());
        }
        let message = format!(
            "{} runs the chart {}, and the rollout has the chart {name}; correct `release` or `chart`",
            driver.title(),
            current.chart_name
        );
        Err(Wait::new(Reason::Invalid, message))
    }
}

/// The user's Helm for one release, with the values that its output must not show.
#[derive(Clone)]
pub struct HelmCommands {
    driver: HelmDriver,
    major_version: u64,
    /// The values that an upgrade keeps.
    release_values: Arc<Value>,
    secrets: Secrets,
}

impl HelmCommands {
    /// For a release that cannot be read.
    pub fn without_release(driver: &HelmDriver, major_version: u64) -> Self {
        Self { driver: driver.clone(), major_version, release_values: Arc::default(), secrets: Secrets::default() }
    }

    /// `rollback_target` is a revision whose values have to be hidden too.
    pub async fn read(
        driver: &HelmDriver,
        major_version: u64,
        release: &InstalledRelease,
        rollback_target: Option<u32>,
        client: &Client,
    ) -> Result<Self, ObserveError> {
        let current = release.current().number;
        let release_values = release.values(current, client).await?;
        let mut other_values = Vec::new();
        for number in rollback_target.into_iter().chain([release.latest.number]).filter(|number| *number != current) {
            other_values.push(release.values(number, client).await?);
        }
        Ok(Self {
            secrets: values::secrets_in(other_values.iter().chain([&release_values])),
            release_values: release_values.into(),
            ..Self::without_release(driver, major_version)
        })
    }

    /// `helm COMMAND RELEASE ARGUMENTS… --namespace NAMESPACE`.
    fn program(&self, command: &str, arguments: &[&str]) -> Program {
        let HelmDriver { release, namespace, .. } = &self.driver;
        let all = [&[command, release], arguments, &["--namespace", namespace]].concat();
        Program { secrets: self.secrets.clone(), ..Helm::of(&self.driver).program(all, Path::new("/")) }
    }

    /// Like [`Self::program`], for a command that takes a chart and files of values.
    fn chart_program(&self, command: &str, chart: ProgramFile, files: &[ProgramFile], flags: &[&str]) -> Program {
        let mut arguments = vec![chart.argument.as_str()];
        for file in files {
            arguments.extend(["--values", &file.argument]);
        }
        let mut program = self.program(command, &[&arguments, flags].concat());
        program.secrets.0.extend(values::secrets_in(&values::parse_files(files)).0);
        program.secrets.0.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        program.files = [&[chart], files].concat();
        program
    }

    /// Any other way to add values drops either the user's earlier values or the new chart's defaults.
    fn upgrade_program(&self, inputs: &ChartInputs, flags: &[&str]) -> Program {
        let always = ["--version", &inputs.chart.metadata.version, "--reset-then-reuse-values"];
        self.chart_program("upgrade", inputs.chart.file(), &inputs.values_files, &[&always, flags].concat())
    }

    /// Renders the upgrade with the cluster's help, prints it as a release record, and writes nothing.
    pub fn dry_run(&self, inputs: &ChartInputs) -> Program {
        self.upgrade_program(inputs, &["--dry-run=server", "--output", "json"])
    }

    /// Renders `chart` without a cluster, with the values that an upgrade would have.
    pub fn template(&self, chart: ProgramFile, values_files: &[ProgramFile], flags: &[&str]) -> Program {
        let release_values = ProgramFile {
            argument: "the release's values".into(),
            content: self.release_values.to_string().into_bytes().into(),
        };
        let files = [&[release_values], values_files].concat();
        self.chart_program("template", chart, &files, &[&["--is-upgrade"], flags].concat())
    }

    /// The upgrade that follows the release's latest revision. `previous` is the revision to roll back to.
    pub fn upgrade(
        &self,
        inputs: &ChartInputs,
        latest: &Revision,
        previous: Option<u32>,
        context: &AttemptContext<'_>,
    ) -> Program {
        let labels = format!(
            "{STORE_LABEL}={},{ATTEMPT_LABEL}={},{REVISION_LABEL}={},{PREVIOUS_LABEL}={}",
            context.store,
            context.attempt,
            latest.number.saturating_add(1),
            previous.map_or("none".into(), |number| number.to_string()),
        );
        let description = format!("Upgraded by fleetup, in run {} of rollout {}", context.run, context.rollout);
        let program = self.upgrade_program(inputs, &["--labels", &labels, "--description", &description]);
        self.for_launch(program, "upgrade".into(), latest)
    }

    /// Without a number, Helm would go back by one revision, even to a failed one.
    pub fn rollback(&self, target: &Revision) -> Program {
        let number = target.number.to_string();
        self.for_launch(self.program("rollback", &[&number]), format!("rollback to {number}"), target)
    }

    /// `model` is the revision whose method of applying Helm 4 will use.
    fn for_launch(&self, mut program: Program, step: String, model: &Revision) -> Program {
        let timeout = self.driver.timeout();
        program.argv.extend(["--timeout".into(), format!("{}ms", timeout.as_millis())]);
        // Like Helm 3, overwrite a field that an autoscaler or kubectl has set, instead of failing.
        if self.major_version >= 4 && model.is_server_side {
            program.argv.push("--force-conflicts".into());
        }
        Program {
            step: Some(step),
            timeout: max_run_time(&self.driver) - GRACE_PERIOD,
            grace_period: GRACE_PERIOD,
            // A chart's notes often print passwords.
            stdout: StdoutMode::Discarded,
            ..program
        }
    }
}

/// No launched Helm is still running after this time.
pub fn max_run_time(driver: &HelmDriver) -> Duration {
    driver.timeout().saturating_add(TIMEOUT_MARGIN + GRACE_PERIOD)
}

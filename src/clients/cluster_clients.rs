//! The clients that a driver or a check uses for one cluster: Kubernetes, HTTP and programs.

use std::{
    env::JoinPathsError,
    io::{self, Write},
    sync::LazyLock,
    time::Duration,
};

use reqwest::{Method, RequestBuilder};
use secrecy::ExposeSecret;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{HttpEndpoint, HttpError, HttpResponse};
use crate::{
    exec::{self, Capture, Leftovers, ProcessOutput, Program, RunError, RunOptions},
    k8s::{connect::ConnectError, read::Reader},
    util::{
        limiter::{ConcurrencyLimiter, Priority},
        redact,
    },
};

/// The programs of a whole fleet must not all start at once.
static PROGRAM_LIMITER: LazyLock<ConcurrencyLimiter> =
    LazyLock::new(|| ConcurrencyLimiter::new(16, Duration::from_secs(5)));

/// Access to one cluster's API server, to HTTP services, and to programs that act on that cluster.
pub struct Clients<'a> {
    pub kubernetes: &'a mut Reader,
}

/// Why [`Clients::run`] has no exit status.
#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    #[error(transparent)]
    ReadKubeconfig(#[from] ConnectError),
    #[error("cannot write a temporary kubeconfig: {0}")]
    WriteKubeconfig(io::Error),
    #[error("cannot list the kubeconfig files in KUBECONFIG: {0}")]
    JoinPaths(JoinPathsError),
    #[error(transparent)]
    Run(#[from] RunError),
}

impl Clients<'_> {
    /// Sends one HTTP request, with a deadline and a limit on the size of the response. `finish` adds a query or a body.
    pub async fn http(
        &self,
        server: &HttpEndpoint<'_>,
        method: Method,
        path: &[&str],
        finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<HttpResponse, HttpError> {
        server.send(method, path, finish).await
    }

    /// Runs a short program with a `KUBECONFIG` for this cluster, and then kills all that the program has started.
    /// Pass its output through [`Self::redact`] before showing or storing it.
    pub async fn run(&self, program: &Program, capture: Capture) -> Result<ProcessOutput, ProgramError> {
        if program.is_limited {
            let _permit = exec::limit::acquire_for_preflight().await;
            return self.run_now(program, capture).await;
        }
        PROGRAM_LIMITER.acquire(Priority::Normal).await.run(self.run_now(program, capture)).await
    }

    async fn run_now(&self, program: &Program, capture: Capture) -> Result<ProcessOutput, ProgramError> {
        let client = self.kubernetes.client();
        let endpoint = client.endpoint();
        let mut kubeconfig = client.kubeconfig().await?;
        let mut file = NamedTempFile::new().map_err(ProgramError::WriteKubeconfig)?;
        // The first file wins, so a plain `kubectl` reaches the same server as this client.
        let mut paths = vec![file.path().to_owned()];
        if endpoint.secret.is_none() {
            // The program finds the user in the original files, so no secret is copied.
            kubeconfig["users"] = json!([]);
            paths.extend(endpoint.kubeconfigs.iter().cloned());
        }
        file.write_all(kubeconfig.to_string().as_bytes()).map_err(ProgramError::WriteKubeconfig)?;
        let command = program.to_command(std::env::join_paths(paths).map_err(ProgramError::JoinPaths)?);
        Ok(exec::run(command, RunOptions { timeout: program.timeout, capture, leftovers: Leftovers::Kill }).await?)
    }

    /// A program's output without the cluster's credentials. `None` if the credentials cannot be read.
    pub async fn redact(&self, output: &str) -> Option<String> {
        let client = self.kubernetes.client();
        let kubeconfig = client.kubeconfig().await.ok()?;
        let token = client.token().map(ExposeSecret::expose_secret);
        Some(redact::hide_secrets(output, redact::secrets_in(&kubeconfig).into_iter().chain(token)))
    }
}

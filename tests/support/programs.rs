//! Runs external programs, which must not outlive the tests however the tests end.

use std::{
    fs::File,
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Runs a program that must succeed, and returns its standard output. The program runs in the repository, with none of
/// the developer's settings.
pub async fn output(name: &str, args: &[&str], input: &str) -> String {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("input"), input).unwrap();
    let mut command = tokio::process::Command::new(find(name));
    command.args(args).current_dir(ROOT).env_clear().env("HOME", home.path());
    let child = command.stdin(File::open(home.path().join("input")).unwrap()).output();
    let output = child.await.unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{name} {args:?}: {stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

pub fn find(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file());
    found.unwrap_or_else(|| panic!("{name} is not on the PATH; run the tests with tests/run, which fetches it"))
}

/// A free port below the kernel's ephemeral range, so that no other test can be given the port meanwhile.
pub fn free_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(15_000..32_000))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// A shell that cleans up when its stdin closes, which happens when the guard is dropped or the test process dies.
pub struct ProcessGuard(Child);

impl ProcessGuard {
    fn spawn_shell(script: &str, shell: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", script, "sh"]).stdin(Stdio::piped()).process_group(0);
        Self(shell(&mut command).spawn().unwrap())
    }

    pub fn start(folder: &Path, name: &str, args: &[String]) -> Self {
        Self::ending_with("KILL", folder, name, args)
    }

    pub fn ending_with(signal: &str, folder: &Path, name: &str, args: &[String]) -> Self {
        let log = File::create(folder.join(format!("{name}.log"))).unwrap();
        Self::spawn_shell(&format!(r#""$@" </dev/null & read -r _; kill -{signal} $!; wait; kill -9 0"#), |shell| {
            shell.arg(find(name)).args(args).current_dir(folder).stdout(log.try_clone().unwrap()).stderr(log)
        })
    }

    /// Removes a folder when the guard ends. This is for folders in statics, which are never dropped.
    pub fn remove_later(folder: &Path) -> Self {
        Self::spawn_shell(r#"read -r _; sleep 1; rm -rf "$1""#, |shell| {
            shell.arg(folder).stdout(Stdio::null()).stderr(Stdio::null())
        })
    }
}

impl Drop for ProcessGuard {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        self.0.wait().ok();
    }
}
